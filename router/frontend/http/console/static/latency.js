// The latency of each recent request, against its model's objectives.

import { empty, h, heading } from "./dom.js";
import { count, percent, plural, share, time } from "./format.js";

const MEASURES = {
  ttft_s: ["TTFT", "time to the first token"],
  itl_s: ["ITL", "slowest tenth of the gaps between tokens"],
  tpot_s: ["TPOT", "mean gap between tokens"],
};

export function latencyPanel({ models, requests, tenants }) {
  const sections = models.map((model) => {
    const ended = requests.recent.filter((request) => request.model === model.name).toReversed();
    if (!ended.length && models.length > 1) return null;
    const measures = model.task === "generate" ? ["ttft_s", "itl_s", model.objectives.tpot_s && "tpot_s"] : ["ttft_s"];
    const charts = measures.filter(Boolean).map((measure) => chart(measure, model.objectives[measure], ended));
    const title = models.length > 1 && h("h3", {}, model.name);
    return h(
      "div",
      { key: model.name },
      title,
      h("div.charts", {}, charts),
      "met" in model && verdicts(model, model.recent.met_share),
    );
  });
  const note = h("span.muted", {}, "one column for each recent request");
  const own = !models.some((model) => "met" in model) && tenants.map((tenant) => verdicts(tenant, null));
  return [heading("Latency", note), sections.some(Boolean) ? sections : empty("No request has ended lately."), own];
}

/** The charts have only the requests that got an answer, so this line counts the others too. */
function verdicts({ met, missed }, recentShare) {
  if (!met && !missed) return null;
  const lately = recentShare === null ? "" : `, and by ${share(recentShare)} in the last 10 s`;
  const figures = `Objectives met by ${share(met / (met + missed))} of ${plural(met + missed, "request")} since the start${lately}.`;
  return h("p.verdicts", {}, h("strong", {}, figures), missed > 0 && " A refusal or a failure is a miss too.");
}

function chart(measure, objective, requests) {
  const [name, meaning] = MEASURES[measure];
  const timed = requests.filter((request) => request[measure] !== null);
  const times = timed.map((request) => request[measure]).sort((a, b) => a - b);
  const top = 1.1 * Math.max(objective ?? 0, times.at(-1) ?? 0, 0.001);
  const columns = timed.map((request) =>
    h("span.column", {
      key: request.id,
      class: objective && request[measure] > objective ? "over" : null,
      title: time(request[measure]),
      "data-request": request.id,
      style: { height: percent(request[measure] / top) },
    }),
  );
  const line = objective && h("span.objective", { key: "objective", style: { bottom: percent(objective / top) } });
  return h(
    "figure",
    {},
    h("figcaption", {}, h("strong", {}, name), " ", h("span.muted", {}, meaning)),
    h("div.plot", { "aria-hidden": true }, columns, line),
    h("p", {}, summary(times, objective)),
  );
}

function summary(times, objective) {
  const goal = objective ? `the objective of ${time(objective)}` : null;
  if (!times.length) return `Nothing timed yet${goal ? ` against ${goal}` : ""}.`;
  const median = (times[Math.floor((times.length - 1) / 2)] + times[Math.floor(times.length / 2)]) / 2;
  const figures = `Median ${time(median)}, worst ${time(times.at(-1))}.`;
  const within = times.filter((each) => each <= objective).length;
  return `${figures} ${goal ? `${count(within)} of ${count(times.length)} within ${goal}.` : "There is no objective."}`;
}
