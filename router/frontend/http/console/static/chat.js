// The chat box. It calls the ordinary chat API, and shows the route of each answer.

import { ApiError, streamChat } from "./api.js";
import { byId, empty, h, render } from "./dom.js";
import { count, plural, size, time } from "./format.js";

const MAX_IMAGE_BYTES = 20 << 20; // the cluster's own limit
const EVENTS = { migration: "Moved away from", preemption: "Preempted on", recompute: "Recomputed on" };

let maxImages = new Map(); // by each name that can chat
let turns = [];
let attached = [];
let answering = null; // the AbortController of the answer under way
let isDrawDue = false;

/** Wire up the box. `onChange` is called when a request has begun or ended. */
export function startChat(onChange) {
  byId("chat-form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (answering) answering.abort();
    else send(onChange);
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key === "Escape") answering?.abort();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!answering) send(onChange);
  });
  byId("prompt").addEventListener("paste", (event) => attach(event.clipboardData.files));
  byId("attach").addEventListener("click", () => byId("image-file").click());
  byId("image-file").addEventListener("change", async ({ target }) => {
    await attach(target.files);
    target.value = "";
  });
  byId("attached").addEventListener("click", ({ target }) => {
    if (!target.matches("button")) return;
    attached.splice(Number(target.value), 1);
    draw();
    byId("prompt").focus();
  });
  byId("chat-model").addEventListener("change", draw);
  byId("new-chat").addEventListener("click", () => {
    resetChat();
    byId("prompt").focus();
  });
}

export function setChatModels(models) {
  const chatting = models.filter((model) => model.task === "generate");
  const latest = chatting.flatMap((model) => model.names.map((name) => [name, model.max_images]));
  if (maxImages.size && JSON.stringify(latest) === JSON.stringify([...maxImages])) return;
  maxImages = new Map(latest);
  render(
    byId("chat-model"),
    latest.map(([name]) => h("option", { key: name, value: name }, name)),
  );
  draw();
}

export function resetChat() {
  answering?.abort();
  [turns, attached] = [[], []];
  render(byId("chat-error"));
  draw();
}

async function attach(files) {
  render(byId("chat-error"));
  for (const file of [...files]) {
    const problem = await whyNotAttach(file);
    if (problem) render(byId("chat-error"), `${file.name} was not added: ${problem}.`);
    else attached.push({ name: file.name, url: await dataUrl(file) });
  }
  draw();
}

async function whyNotAttach(file) {
  const limit = maxImages.get(byId("chat-model").value);
  if (!limit) return "this model takes no images";
  if (file.size > MAX_IMAGE_BYTES) return `it is larger than ${size(MAX_IMAGE_BYTES)}`;
  if (!(await createImageBitmap(file).catch(() => null))) return "it is not an image that can be read";
  return attached.length >= limit ? `this model takes ${plural(limit, "image")} at most` : null;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

async function send(onChange) {
  const turn = { question: byId("prompt").value, images: attached, text: "", reasoning: "" };
  if (!turn.question.trim() && !attached.length) return;
  // A question that got no answer is left out, or it would spoil every later one.
  const messages = [...turns.filter((earlier) => earlier.text).flatMap(messagesOf), messagesOf(turn)[0]];
  turns.push(turn);
  [attached, byId("prompt").value, answering] = [[], "", new AbortController()];
  render(byId("chat-error"));
  draw();
  byId("turns").scrollTop = byId("turns").scrollHeight;
  const sentAt = performance.now();
  try {
    for await (const event of streamChat({ model: byId("chat-model").value, messages }, answering.signal)) {
      if (!turn.id) onChange();
      turn.id = event.id.replace("chatcmpl-", "");
      turn.ttft_s ??= (performance.now() - sentAt) / 1e3;
      turn.usage = event.usage ?? turn.usage;
      for (const { delta, route, finish_reason } of event.choices) {
        turn.text += delta.content ?? "";
        turn.reasoning += delta.reasoning ?? "";
        turn.route = route ?? turn.route;
        if (finish_reason === "length") turn.problem = "The answer reached its token limit.";
      }
      drawSoon();
    }
  } catch (error) {
    turn.problem = answering.signal.aborted ? "Stopped." : explain(error, messages.length > 1);
    if (!answering.signal.aborted && !turn.text) byId("prompt").value ||= turn.question; // Enter then tries again.
  }
  answering = null;
  draw();
  onChange();
}

function explain(error, hasHistory) {
  if (!(error instanceof ApiError)) return "The connection to the cluster broke.";
  const isFull = error.code === "context_length_exceeded" && hasHistory;
  return isFull
    ? "The conversation no longer fits the model's context. Start a new chat."
    : `Failed: ${error.message}.`;
}

function messagesOf({ question, images, text }) {
  const parts = [
    ...images.map(({ url }) => ({ type: "image_url", image_url: { url } })),
    { type: "text", text: question },
  ];
  return [
    { role: "user", content: images.length ? parts : question },
    { role: "assistant", content: text },
  ];
}

function drawSoon() {
  if (!isDrawDue) setTimeout(draw, 100);
  isDrawDue = true;
}

function draw() {
  isDrawDue = false;
  const log = byId("turns");
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  const hint = maxImages.size ? "Each answer shows the workers that it ran on." : "No model here can chat.";
  render(log, turns.length ? turns.map(turnView) : empty(hint));
  log.setAttribute("aria-busy", Boolean(answering));
  if (isAtEnd) log.scrollTop = log.scrollHeight;
  render(byId("attached"), attached.map(attachmentView));
  render(byId("send"), answering ? "Stop" : "Send");
  byId("chat-form").hidden = byId("chat-model").hidden = byId("new-chat").hidden = !maxImages.size;
  byId("attach").hidden = !maxImages.get(byId("chat-model").value);
}

const thumbnail = ({ name, url }) => h("img", { src: url, alt: name });

function attachmentView(image, place) {
  return h(
    "li",
    {},
    thumbnail(image),
    h("button", { type: "button", value: place, "aria-label": `Remove ${image.name}` }, "×"),
  );
}

function turnView(turn) {
  const isWaiting = !turn.text && !turn.reasoning && !turn.problem && !turn.route;
  return h(
    "div.turn",
    {},
    h("div.question", { dir: "auto" }, turn.images.map(thumbnail), turn.question),
    turn.reasoning !== "" && h("p.reasoning.muted", { dir: "auto" }, turn.reasoning),
    isWaiting ? h("p.muted", {}, "Waiting for the first token…") : h("p.answer", { dir: "auto" }, turn.text),
    turn.problem && h("p.error", {}, turn.problem),
    turn.route && routeView(turn),
  );
}

function routeView({ id, route, usage, ttft_s }) {
  const step = (kind, text) => h("span.step", { class: kind }, text);
  const path = [
    step("prefill", `prompt on ${route.prefill_worker}`),
    route.disaggregated && [" → ", step("handoff", `hand-off ${time(route.handoff_ms / 1e3)}`)],
    " → ",
    step("decode", `answer on ${route.decode_worker}`),
  ];
  const facts = [
    `TTFT ${time(ttft_s)}`,
    usage &&
      `${count(usage.prompt_tokens)} tokens in (${count(route.cached_tokens)} cached), ${count(usage.completion_tokens)} out`,
    route.transferred_bytes > 0 && `${size(route.transferred_bytes)} of KV moved`,
    route.image_workers.length > 0 &&
      `${plural(route.image_workers.length, "image")} encoded on ${[...new Set(route.image_workers)].join(", ")}`,
  ];
  return h(
    "div.route",
    {},
    h("p.path", {}, path),
    h("p.muted", {}, `${route.disaggregated ? "Handed off" : "Not handed off"}: ${route.reason}.`),
    route.events.map(({ kind, worker, cause }) => h("p.muted", {}, `${EVENTS[kind]} ${worker}: ${cause}.`)),
    h("p.muted", {}, facts.filter(Boolean).join(" · ")),
    h("button.link", { type: "button", "data-request": id }, "Show on the timeline"),
  );
}
