// Ask the cluster for its state while the page is in view, and show it.

import { ApiError, forgetKey, getState, hasKey, setKey } from "./api.js";
import { resetChat, setChatModels, startChat } from "./chat.js";
import { byId, render } from "./dom.js";
import { clock } from "./format.js";
import { latencyPanel } from "./latency.js";
import { poolsPanel } from "./pools.js";
import { requestsPanel } from "./requests.js";
import { timelinePanel } from "./timeline.js";
import { usagePanel } from "./usage.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 8000;

let state = null;
let selectedId = null;
let isPaused = false;
let timer = 0;
let lastPoll = 0; // The answer to any earlier poll is dropped.

async function poll() {
  clearTimeout(timer);
  const thisPoll = ++lastPoll;
  if (document.hidden || isPaused || !byId("key-form").hidden) return;
  const outcome = await getState(TIMEOUT_MS).catch((error) => error);
  if (thisPoll !== lastPoll) return;
  if (outcome.code === "invalid_api_key") return askForKey(hasKey() ? "The cluster does not accept this key." : "");
  timer = setTimeout(poll, POLL_MS);
  if (outcome instanceof Error) showDisconnected(outcome);
  else show(outcome);
}

function show(latest) {
  state = latest;
  const { caller, cluster, requests } = state;
  const faults = [...(cluster?.degraded ?? [])];
  if (requests.silent_frontends) faults.push("a frontend does not answer, so its requests are missing");
  setConnection(faults.length ? "Degraded" : "Live", faults.length ? "warning" : "good");
  setProblem(faults.length ? `Degraded: ${faults.join("; ")}.` : "");
  render(byId("caller"), caller.has_key && (caller.is_admin ? "Admin key" : `Key of ${caller.name ?? "no name"}`));
  byId("change-key").hidden = !caller.has_key;
  document.querySelector("main").hidden = false;
  document.body.classList.remove("stale");
  setChatModels(state.models);
  draw();
}

function draw() {
  const { active, recent } = state.requests;
  // A request may end between the two lists' being made. The newest comes first.
  const requests = [...new Map([...active, ...recent].map((request) => [request.id, request])).values()];
  requests.sort((a, b) => b.arrived_at - a.arrived_at);
  render(byId("pools"), poolsPanel(state));
  render(byId("timeline"), timelinePanel(state, requests, selectedId));
  render(byId("latency"), latencyPanel(state));
  render(byId("requests"), requestsPanel(state, requests, selectedId));
  render(byId("usage"), usagePanel(state));
}

function showDisconnected(error) {
  const cause = error instanceof ApiError ? `The cluster says: ${error.message}.` : "The cluster does not answer.";
  setConnection("Disconnected", "bad");
  setProblem(`${cause} ${state ? `What you see is from ${clock(state.now)}. ` : ""}The page keeps trying.`);
  document.body.classList.add("stale");
}

function askForKey(error) {
  forgetKey();
  resetChat();
  state = selectedId = null;
  lastPoll++;
  for (const panel of byId("figures").children) render(panel);
  document.querySelector("main").hidden = byId("change-key").hidden = true;
  byId("key-form").hidden = false;
  render(byId("caller"));
  render(byId("key-error"), error);
  setConnection("Needs a key", "warning");
  setProblem("");
  byId("key").focus();
}

function setConnection(text, tone) {
  render(byId("connection"), text);
  byId("connection").className = `chip ${tone}`;
}

function setProblem(text) {
  render(byId("problem"), text);
  byId("problem").hidden = !text;
}

function setPaused(paused) {
  isPaused = paused;
  byId("pause").setAttribute("aria-pressed", paused);
  if (paused) setConnection("Paused", "warning");
  poll();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!/^[!-~]+$/.test(key)) return render(byId("key-error"), "A key is printable ASCII without spaces.");
  setKey(key);
  byId("key").value = "";
  byId("key-form").hidden = true;
  setPaused(false);
});
byId("change-key").addEventListener("click", () => askForKey(""));
byId("pause").addEventListener("click", () => setPaused(!isPaused));
document.addEventListener("visibilitychange", poll);
document.addEventListener("click", (event) => {
  const id = event.target.closest("[data-request]")?.dataset.request;
  if (!id) return;
  const isFromChat = Boolean(event.target.closest("#chat"));
  selectedId = id === selectedId && !isFromChat ? null : id;
  draw();
  byId("selected")?.scrollIntoView({ block: "nearest" });
});

startChat(poll);
poll();
