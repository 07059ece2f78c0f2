// Fetches /status, /history and /failures once a second, and draws them.
"use strict";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 3000;
const STATE_TONES = { ready: "good", draining: "warn" };

let latest = null; // The last status and history that came, and when they did.

function drawState(tone, text) {
  $("#state").className = `chip ${tone}`;
  $("#state").textContent = text;
}

function drawHeader({ state, workers, config, notices }) {
  drawState(STATE_TONES[state] ?? "bad", state);
  const stuck = workers.filter((worker) => worker.state === "stuck").length;
  const facts = [
    plural(workers.length, "worker") + (stuck ? ` (${stuck} stuck)` : ""),
    plural(sum(workers, "connections"), "connection"),
    `config ${config.hash}, loaded ${new Date(config.loaded_at).toLocaleString()}`,
  ];
  patch($("#facts"), facts.map((fact, index) => element("span", "", index > 0 && " · ", fact)));
  patch($("#notices"), notices.map(({ level, text }) => element("p", `notice ${LEVEL_TONES[level]}`, text)));
}

function drawTables({ status, history }) {
  drawTargets(status.targets, history);
  drawReplicas(status.targets);
  drawClients(status.clients, history);
  drawTopTargets(status.top_targets);
  drawTopUsers(status.clients);
  drawFleet(status, history);
  drawKeys(status.keys);
  drawLog(status.log);
}

function drawOffline() {
  drawState("bad", "no answer");
  const age = latest ? ` What follows is from ${latest.at.toLocaleTimeString()}.` : "";
  setText($("#offline"), `rawproxy is stopped, stuck or out of reach.${age}`);
}

// Returns the document, or null if the listener did not give it in time.
async function fetchJson(path) {
  try {
    const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function refreshFailures() {
  const path = failuresPath();
  const found = await fetchJson(path);
  if (path !== failuresPath()) return; // The reader has typed on, and a later answer is on its way.
  if (found) drawFailures(found);
  else if (searchText()) drawRows("failures", [], 0, "Failures cannot be searched while rawproxy does not answer.");
}

async function refresh() {
  const [status, history] = await Promise.all([fetchJson("status"), fetchJson("history"), refreshFailures()]);
  setTimeout(refresh, REFRESH_MS);
  const isOffline = !status || !history;
  document.body.classList.toggle("stale", isOffline);
  $("#offline").hidden = !isOffline;
  if (isOffline) {
    drawOffline();
  } else {
    latest = { status, history, at: new Date() };
    drawHeader(status);
    drawTables(latest);
  }
}

function redrawAtOnce() {
  if (heldRange()) getSelection().removeAllRanges(); // A selection would hold its table still.
  if (latest) drawTables(latest);
  refreshFailures();
}

$("#filter").addEventListener("input", redrawAtOnce);
$("main").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  showMore(target);
  redrawAtOnce();
});
document.addEventListener("selectionchange", () => {
  $("#held").hidden = !heldRange();
});
refresh();
