// The table of the latest requests. It is the timeline's way in for a keyboard or a screen reader.

import { empty, h, heading, table } from "./dom.js";
import { count, time } from "./format.js";
import { describeStage, stageBar } from "./timeline.js";

const MAX_ROWS = 10;
const TONES = { running: "good", queued: "warning", failed: "bad" };

export function requestsPanel({ caller, models, requests }, { showsSlowest, kept, selected }) {
  const more = requests.num_held_back > 0 ? `, and ${count(requests.num_held_back)} more inputs of their calls` : "";
  const orders = ["Latest", "Slowest"].map((order) =>
    h("button", { type: "button", "data-order": order, "aria-pressed": showsSlowest === (order === "Slowest") }, order),
  );
  const summary = h("span.muted", {}, `${count(requests.num_active)} running or queued${more}`);
  const title = heading("Requests", summary, h("span.orders", {}, orders));
  const first = (showsSlowest ? requests.slowest : [...requests.active, ...requests.recent]).slice(0, MAX_ROWS);
  const shown = [...first, ...kept.filter(({ id }) => !first.some((request) => request.id === id))];
  if (!shown.length) return [title, empty("No recent request.")];
  const columns = [
    ["Request", (request) => selectButton(request, selected?.id)],
    caller.has_key && ["Tenant", ({ tenant }) => tenant.replace(/^(key:.{8}).+/, "$1…")],
    models.length > 1 && ["Model", ({ model }) => h("span.clipped", { title: model }, model)],
    ["State", (request) => h("span.chip", { class: TONES[request.state] }, request.error ?? request.state)],
    ["Workers", ({ workers }) => h("span.wrapped", {}, workers.join(" → ") || "–")],
    [">In", (request) => count(request.prompt_tokens)],
    [">Out", (request) => count(request.output_tokens)],
    [">Time", (request) => time(request.age_s)],
    ["Stages", stages],
  ].filter(Boolean);
  const rows = shown.map((request) => ({
    key: request.id,
    class: request.id === selected?.id ? "selected" : null,
    cells: columns.map(([, cell]) => cell(request)),
  }));
  return [
    title,
    table(
      "Requests",
      columns.map(([name]) => name),
      rows,
    ),
  ];
}

function selectButton({ id }, selectedId) {
  const short = id.slice(0, 8) + id.slice(24); // A call's several prompts are numbered at the end.
  return h(
    "button.link",
    { type: "button", "data-request": id, "aria-pressed": id === selectedId },
    h("code", {}, short),
  );
}

function stages(request) {
  const text = request.stages.map((stage) => describeStage(stage, request)).join("; ");
  return h(
    "div.bars",
    { role: "img", "aria-label": text },
    request.stages.map((stage) => stageBar(stage, request)),
  );
}
