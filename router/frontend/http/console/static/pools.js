// Each model with its two pools and its bottleneck, and the stores through which their KV travels.

import { empty, h } from "./dom.js";
import { count, percent, plural, share, size } from "./format.js";

const POOLS = { prefill: ["Prefill pool", "reads prompts"], decode: ["Decode pool", "writes answers"] };
const TONES = { serving: "good", ready: "good", sleeping: "", unavailable: "bad", restarting: "bad" };

export function poolsPanel({ models, cluster }) {
  if (!cluster) {
    return [models.map(title), empty("The pools, the workers and the stores show only with the admin key.")];
  }
  const sections = models.map((model) => {
    const workers = cluster.workers.filter((worker) => worker.model === model.name);
    const roles = model.task === "generate" ? ["prefill", "decode"] : ["prefill"];
    const pools = h(
      "div.pools",
      {},
      roles.map((role) => pool(role, model, workers)),
    );
    const sentence = h("p.bottleneck", {}, bottleneck(model));
    return h("div.model", { key: model.name }, title(model), sentence, model.state !== "sleeping" && pools);
  });
  return [sections, caches(cluster)];
}

function title(model) {
  const state = h("span.chip", { class: TONES[model.state] ?? "warning" }, model.state);
  const queued = model.queued > 0 && h("span.chip.warning", {}, `${count(model.queued)} queued`);
  return h("div.heading", {}, h("h2", {}, model.name), state, queued);
}

function bottleneck({ state, bottleneck: { part, reason } }) {
  if (state === "sleeping") return "It sleeps without workers, and the next request wakes it.";
  if (state === "unavailable") return "No worker serves, so requests wait for one or time out.";
  if (!part) return `No bottleneck: ${reason}.`;
  return [h("strong", {}, `The bottleneck is the ${part}${part === "store" ? "" : " pool"}`), `: ${reason}.`];
}

function pool(role, model, workers) {
  const [name, job] = POOLS[role];
  const own = workers.filter((worker) => worker.role === role);
  const busy = `${job}; ${share(model.recent[role].busy)} busy`;
  return h(
    "div.pool",
    { class: role },
    h("h3", {}, name, " ", h("span.muted", {}, own.length ? busy : "has no workers")),
    own.map((worker) => workerRow(worker, model)),
  );
}

function workerRow(worker, model) {
  const notes = [
    worker.works_as && worker.works_as !== worker.role && `works as ${worker.works_as}`,
    worker.restarts > 0 && plural(worker.restarts, "restart"),
  ];
  const load = `${count(worker.running)} running${worker.waiting ? `, ${count(worker.waiting)} waiting` : ""}`;
  const kv = worker.blocks_held / worker.blocks_total;
  return h(
    "div.worker",
    { key: worker.id },
    h(
      "p",
      {},
      h("strong", {}, worker.id),
      worker.state !== "ready" && h("span.chip", { class: TONES[worker.state] ?? "warning" }, worker.state),
      h("span.muted", {}, notes.filter(Boolean).join(", ")),
    ),
    meter("Load", worker.running / model.max_num_seqs, load),
    worker.blocks_total > 0 && meter("KV", kv, `${share(kv)} of ${count(worker.blocks_total)} blocks`),
    worker.last_error && h("p.muted.last-error", {}, `Last error: ${worker.last_error}`),
  );
}

function caches({ stores, counters }) {
  const total = counters.prompt_tokens;
  const onWorkers = counters.cached_tokens - stores.reduce((sum, store) => sum + store.hit_tokens, 0);
  const hits = (tokens) =>
    meter("Hits", total && tokens / total, total ? `${share(tokens / total)} of tokens` : "no prompts yet");
  const tiers = stores.map((store) => {
    const used = store.leased_bytes + store.cached_bytes + store.pinned_bytes;
    const state = store.state !== "ready" && h("span.chip.bad", {}, store.state);
    return h(
      "div.worker",
      {},
      h("p", {}, h("strong", {}, store.kind), state),
      hits(store.hit_tokens),
      meter("Used", used / store.capacity_bytes, `${size(used)} of ${size(store.capacity_bytes)}`),
      state && store.last_error && h("p.muted.last-error", {}, store.last_error),
    );
  });
  const job = `carry KV between the pools, and cache prefixes; ${size(counters.transferred_bytes)} handed off`;
  return h(
    "div.pool.handoff",
    { key: "stores" },
    h("h3", {}, "KV stores ", h("span.muted", {}, job)),
    h(
      "div.pools",
      {},
      tiers,
      h("div.worker", {}, h("p", {}, h("strong", {}, "The workers' own caches")), hits(onWorkers)),
    ),
  );
}

function meter(label, value, text) {
  const bar = h("span.track", { "aria-hidden": true }, h("span", { style: { width: percent(value) } }));
  return h("div.meter", {}, h("span.muted", {}, label), bar, h("span", {}, text));
}
