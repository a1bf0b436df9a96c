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
let kept = [];
let isPaused = false;
let showsSlowest = false;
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
  const main = document.querySelector("main");
  const isSignedInNow = main.hidden && caller.has_key;
  main.hidden = false;
  if (isSignedInNow) main.focus({ preventScroll: true }); // The form that had the focus is gone.
  document.body.classList.remove("stale");
  setChatModels(state.models);
  draw();
}

const isLive = () => !isPaused && !document.body.classList.contains("stale");

function draw() {
  const { active, recent, slowest } = state.requests;
  const latest = [...active, ...recent];
  // The request that is chosen, or that has the focus, stays in view however many others come.
  const wanted = [selectedId, document.activeElement?.closest("#requests [data-request]")?.dataset.request];
  const known = [...latest, ...slowest, ...kept];
  kept = [...new Set(wanted.map((id) => known.find((request) => request.id === id)))].filter(Boolean);
  const selected = kept.find((request) => request.id === selectedId);
  render(byId("pools"), poolsPanel(state));
  render(byId("timeline"), timelinePanel(state, latest, selected, isLive()));
  render(byId("latency"), latencyPanel(state));
  render(byId("requests"), requestsPanel(state, { showsSlowest, kept, selected }));
  render(byId("usage"), usagePanel(state));
}

function showDisconnected(error) {
  const cause = error instanceof ApiError ? `The cluster says: ${error.message}.` : "The cluster does not answer.";
  setConnection("Disconnected", "bad");
  setProblem(`${cause} ${state ? `What you see is from ${clock(state.now)}. ` : ""}The page keeps trying.`);
  document.body.classList.add("stale");
  if (state) draw();
}

function askForKey(error) {
  forgetKey();
  resetChat();
  [state, selectedId, kept, byId("prompt").value] = [null, null, [], ""];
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
  render(byId("pause"), paused ? "Resume" : "Pause");
  if (paused) setConnection(state ? `Paused at ${clock(state.now)}` : "Paused", "warning");
  if (state) draw();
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
  if (event.target.matches("[data-order]")) {
    showsSlowest = event.target.dataset.order === "Slowest";
    draw();
  }
  const id = event.target.closest("[data-request]")?.dataset.request;
  if (!id) return;
  const isFromChat = Boolean(event.target.closest("#chat"));
  selectedId = id === selectedId && !isFromChat ? null : id;
  draw();
  byId("selected")?.scrollIntoView({ block: "nearest" });
});

startChat(poll);
poll();
