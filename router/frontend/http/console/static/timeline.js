// The stages of the latest requests, as bars on the workers that ran them.

import { empty, h, heading } from "./dom.js";
import { STAGE_NAMES, clock, count, percent, time } from "./format.js";

const QUIET_S = 10; // Requests from before a silence this long are left out, since they would squeeze the rest.
const WAITING = "Waiting";
const MAX_LANE_PX = 96;
const MAX_ROW_PX = 16;

export function timelinePanel(state, requests, selected, isLive) {
  const legend = Object.entries(STAGE_NAMES).map(([kind, name]) =>
    h("li", {}, h("span.swatch", { class: kind }), name),
  );
  const title = heading("Timeline", h("ul.legend", {}, legend));
  if (!requests.length) return [title, empty("No recent request. Ask something in the chat.")];
  const burst = latestBurst(requests, selected);
  const endsNow = isLive && burst.requests.some((request) => request.stages.some((stage) => stage.end_s === null));
  const lanes = barsByLane(state, burst).map((bars) => lane(bars, state.models.length > 1, burst, selected));
  const span = time(burst.end - burst.start);
  const axis = [`${span} earlier`, endsNow ? "now" : clock(burst.end)].map((text) => h("span", {}, text));
  const label = `${count(burst.requests.length)} requests over ${span}. The table of requests has the same stages as text.`;
  return [
    title,
    h("div.lanes", { role: "img", "aria-label": label }, lanes),
    h("p.axis.muted", {}, axis),
    selected ? details(selected) : h("p.muted", {}, hint(state, burst)),
  ];
}

function hint({ requests: { active, num_active } }, burst) {
  const stages = burst.requests.flatMap((request) => request.stages.map((stage) => stage.kind));
  const staysLocal = stages.includes("decode") && !stages.includes("handoff");
  return [
    num_active > active.length && `Of the ${count(num_active)} requests under way, ${count(active.length)} are drawn. `,
    "Choose a bar, or a request in the table, to see where its time went.",
    staysLocal && [
      " None of these was handed off: by default, a prompt goes to the prefill pool only if it would delay running streams. ",
      h("code", {}, "--disaggregate always"),
      " sends every prompt there.",
    ],
  ];
}

/** Return the last run of requests that no silence divides, or the run that has the selected one. */
function latestBurst(requests, selected) {
  const bursts = [];
  for (const request of requests.toSorted((a, b) => a.arrived_at - b.arrived_at)) {
    if (!bursts.length || request.arrived_at > bursts.at(-1).end + QUIET_S) {
      bursts.push({ start: request.arrived_at, end: request.arrived_at + 0.001, requests: [] });
    }
    const burst = bursts.at(-1);
    burst.end = Math.max(burst.end, request.arrived_at + request.age_s);
    burst.requests.push(request);
  }
  return bursts.find((burst) => burst.requests.includes(selected)) ?? bursts.at(-1);
}

function barsByLane({ cluster }, burst) {
  const models = new Set(burst.requests.map((request) => request.model));
  const workers = (cluster?.workers ?? []).filter((worker) => models.has(worker.model));
  const lanes = new Map();
  const laneOf = (name, model) => {
    const key = `${name} ${model}`; // A worker's name may pass to another model.
    if (!lanes.has(key)) lanes.set(key, { key, name, model, bars: [] });
    return lanes.get(key);
  };
  laneOf(WAITING, "");
  workers.forEach((worker) => laneOf(worker.id, worker.model));
  for (const request of burst.requests) {
    request.stages.forEach((stage, place) => {
      const { bars } = stage.worker ? laneOf(stage.worker, request.model) : laneOf(WAITING, "");
      const [start, end] = [stage.start_s, stage.end_s ?? request.age_s].map((at) => request.arrived_at + at);
      bars.push({ request, stage, start, end, key: `${request.id} ${place}` });
    });
  }
  return [...lanes.values()];
}

/** Give each request the first row of the lane that is free for as long as it is there. */
function assignRows(bars) {
  const stays = new Map();
  for (const { request, start, end } of bars) {
    const stay = stays.get(request) ?? { start, end };
    stays.set(request, { start: Math.min(stay.start, start), end: Math.max(stay.end, end) });
  }
  const rowEnds = [];
  for (const stay of [...stays.values()].sort((a, b) => a.start - b.start)) {
    const free = rowEnds.findIndex((end) => end <= stay.start);
    stay.row = free < 0 ? rowEnds.length : free;
    rowEnds[stay.row] = stay.end;
  }
  return { stays, rows: Math.max(rowEnds.length, 1) };
}

function lane({ key, name, model, bars }, namesModel, burst, selected) {
  const { stays, rows } = assignRows(bars);
  const rowPx = Math.min(MAX_ROW_PX, Math.max(2, Math.floor(MAX_LANE_PX / rows)));
  const span = burst.end - burst.start;
  const drawn = bars.map(({ request, stage, start, end, key }) =>
    h("span.bar", {
      key,
      class: `${stage.kind}${burst.requests.includes(selected) && request !== selected ? " faint" : ""}`,
      title: describeStage(stage, request),
      "data-request": request.id,
      style: {
        left: percent((start - burst.start) / span),
        width: percent((end - start) / span),
        top: `${stays.get(request).row * rowPx}px`,
        height: `${rowPx - Math.min(2, Math.floor(rowPx / 4))}px`,
      },
    }),
  );
  const track = h("div.bars", { style: { height: `${rows * rowPx}px` } }, drawn);
  const label = h("span", {}, name, namesModel && h("span.muted.clipped", { title: model }, model));
  return h("div.lane", { key, "data-lane": name }, label, track);
}

const duration = (stage, request) => (stage.end_s ?? request.age_s) - stage.start_s;

export function describeStage(stage, request) {
  return `${STAGE_NAMES[stage.kind]}${stage.worker ? ` on ${stage.worker}` : ""}: ${time(duration(stage, request))}`;
}

/** Describe one of a request's stages as a bar on the request's own scale. */
export function stageBar(stage, request) {
  const total = request.age_s || 1;
  const style = { left: percent(stage.start_s / total), width: percent(duration(stage, request) / total) };
  return h("span.bar", { class: stage.kind, style });
}

function details(request) {
  const facts = [
    request.error ?? request.state,
    `${count(request.prompt_tokens)} tokens in (${count(request.cached_tokens)} cached), ${count(request.output_tokens)} out`,
    `TTFT ${time(request.ttft_s)}`,
    time(request.age_s),
  ];
  const rows = request.stages.map((stage) =>
    h(
      "li",
      {},
      h("span", {}, describeStage(stage, request)),
      h("div.bars", {}, stageBar(stage, request)),
      stage.cause !== "" && h("span.muted.cause", {}, stage.cause),
    ),
  );
  const summary = h("p", {}, h("code", {}, request.id), " ", h("span.muted", {}, facts.join(" · ")));
  return h("div.details", { id: "selected" }, summary, h("ol", {}, rows));
}
