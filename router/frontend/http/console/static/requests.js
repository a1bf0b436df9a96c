// The table of the latest requests. It is the timeline's way in for a keyboard or a screen reader.

import { empty, h, heading, table } from "./dom.js";
import { count, time } from "./format.js";
import { describeStage, stageBar } from "./timeline.js";

const MAX_ROWS = 10;
const TONES = { running: "good", queued: "warning", failed: "bad" };

export function requestsPanel({ caller, models, requests: { num_active } }, requests, selectedId) {
  const title = heading("Requests", h("span.muted", {}, `${count(num_active)} running or queued`));
  if (!requests.length) return [title, empty("No request in the last 15 minutes.")];
  const columns = [
    ["Request", (request) => selectButton(request, selectedId)],
    caller.has_key && ["Tenant", ({ tenant }) => tenant.replace(/^(key:.{8}).+/, "$1…")],
    models.length > 1 && ["Model", (request) => request.model],
    ["State", (request) => h("span.chip", { class: TONES[request.state] }, request.error ?? request.state)],
    ["Workers", (request) => request.workers.join(" → ") || "–"],
    [">In", (request) => count(request.prompt_tokens)],
    [">Out", (request) => count(request.output_tokens)],
    [">Time", (request) => time(request.age_s)],
    ["Stages", stages],
  ].filter(Boolean);
  const shown = requests.filter((request, place) => place < MAX_ROWS || request.id === selectedId);
  const rows = shown.map((request) => ({
    key: request.id,
    class: request.id === selectedId ? "selected" : null,
    cells: columns.map(([, cell]) => cell(request)),
  }));
  return [title, table("The latest requests", columns.map(([name]) => name), rows)];
}

function selectButton({ id }, selectedId) {
  const short = id.slice(0, 8) + id.slice(24); // A call's several prompts are numbered at the end.
  return h("button.link", { type: "button", "data-request": id, "aria-pressed": id === selectedId }, h("code", {}, short));
}

function stages(request) {
  const text = request.stages.map((stage) => describeStage(stage, request)).join("; ");
  return h("div.bars", { role: "img", "aria-label": text }, request.stages.map((stage) => stageBar(stage, request)));
}
