// Draws /status and /history once a second.
"use strict";

const REFRESH_MS = 1000;
const MAX_WARNINGS = 10;

let latest = null; // the two documents, and when they came

function noticesOf({ config, workers, keys, store_up, log_lines_dropped }) {
  const stuck = workers.filter((worker) => worker.state === "stuck").map((worker) => worker.pid);
  const dead = Object.entries(keys).flatMap(([name, each]) =>
    each.filter((key) => key.dead).map((key) => `Key #${key.position} of ${name} is ${KEY_TROUBLES[key.code]}.`),
  );
  const further = config.warnings.length - MAX_WARNINGS;
  return [
    [stuck.length, "bad", `Stuck, and soon to be replaced: worker ${stuck.join(", ")}.`],
    [config.reload_error, "bad", `The last reload was refused: ${config.reload_error}`],
    [dead.length, "bad", dead.join(" ")],
    [!store_up, "bad", "The store is down. Traffic goes on, but processes do not see each other's counts."],
    [config.needs_restart.length, "warn", `A restart is needed to change ${config.needs_restart.join(", ")}.`],
    [log_lines_dropped, "warn", `${plural(log_lines_dropped, "log line")} dropped: the log's reader fell behind.`],
    ...config.warnings.slice(0, MAX_WARNINGS).map((warning) => [true, "warn", warning]),
    [further > 0, "warn", `And ${plural(further, "more warning")}, which \`rawproxy check\` lists.`],
  ].filter(([applies]) => applies);
}

function drawNotices(notices) {
  patch($("#notices"), notices.map(([, tone, text]) => element("p", `notice ${tone}`, text)));
}

function drawState(tone, text) {
  $("#state").className = `chip ${tone}`;
  setText($("#state"), text);
}

function drawHeader(status) {
  const stuck = status.workers.filter((worker) => worker.state === "stuck").length;
  drawState({ ready: "good", draining: "warn" }[status.state] ?? "bad", status.state);
  const facts = [
    plural(status.workers.length, "worker") + (stuck ? ` (${stuck} stuck)` : ""),
    plural(sum(status.workers, "connections"), "connection"),
    `config ${status.config.hash}, loaded ${new Date(status.config.loaded_at).toLocaleString()}`,
  ];
  patch($("#facts"), facts.map((fact, place) => element("span", "", place && " · ", fact)));
  drawNotices(noticesOf(status));
}

function drawTables() {
  if (!latest) return;
  const { status, history } = latest;
  drawTargets(status.targets, history);
  drawReplicas(status.targets);
  drawClients(status.clients, history);
  drawCosts(status.top_targets);
  drawFleet(status, history);
  drawKeys(status.keys);
}

async function fetchJson(path) {
  return (await fetch(path, { signal: AbortSignal.timeout(5 * REFRESH_MS) })).json();
}

async function refresh() {
  const documents = await Promise.all(["status", "history"].map(fetchJson)).catch(() => null);
  setTimeout(refresh, REFRESH_MS);
  document.body.classList.toggle("stale", !documents);
  if (documents) {
    latest = { status: documents[0], history: documents[1], at: new Date() };
    drawHeader(latest.status);
    drawTables();
  } else {
    drawState("bad", "no answer");
    const age = latest ? ` What follows is from ${latest.at.toLocaleTimeString()}.` : "";
    drawNotices([[true, "bad", `rawproxy is stopped, stuck or out of reach.${age}`]]);
  }
}

function redrawForPerson() {
  if (document.activeElement !== $("#filter")) getSelection().removeAllRanges(); // it would hold the rows still
  drawTables();
}

$("#filter").addEventListener("input", redrawForPerson);
$("main").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  showMore(target);
  redrawForPerson();
});
refresh();
