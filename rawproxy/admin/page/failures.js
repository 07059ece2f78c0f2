// Recent failures, and the log. The listener searches the failures, since it keeps more rows than the page fetches.
"use strict";

const FIRST_FAILURES = 8;
const LEVEL_TONES = { error: "bad", warning: "warn" };
const MILD_CODES = /^(CANCELLED|BAD_REQUEST|CONTEXT_TOO_LONG|CONTENT_BLOCKED|(MODEL_)?NOT_FOUND|CLIENT_LIMIT|TOO_LARGE)$/;

function failuresPath() {
  return `failures?${new URLSearchParams({ q: searchText(), limit: rowLimit("failures", FIRST_FAILURES) })}`;
}

function timeCell(time) {
  const when = new Date(time);
  const isToday = when.toDateString() === new Date().toDateString();
  const made = cell(figure(when.toLocaleTimeString("en-GB")), !isToday && small(when.toLocaleDateString()));
  made.title = time;
  return made;
}

// The reason already tells of a lone attempt. Several are listed, since each may have failed in its own way.
function attemptLines({ attempts = [] }) {
  if (attempts.length < 2) return [];
  return attempts.map(({ target, replica, code, reason }, index) => {
    const where = replica ? `${target} at ${replica}` : target;
    return small(`${index + 1}. ${[where, code, reason].filter(Boolean).join(": ")}`);
  });
}

function failureRow(failure) {
  const { request_id, method, path, model, client, user, peer, route, target, status, code, reason } = failure;
  const last = failure.attempts?.at(-1) ?? {};
  // The code is OK for an empty answer, and for an error's status that a path route passed on.
  const fault = code === "OK" ? last.empty : code;
  return element(
    "tr",
    "",
    timeCell(failure.time),
    cell(element("code", "", request_id), method && small(`${method} ${path}`), model && small(`model ${model}`)),
    cell(client ?? "–", user && small(`user ${user}`), peer && small(`from ${peer}`)),
    cell(target ?? "–", last.replica && small(last.replica), !target && route && small(`route ${route}`)),
    cell(fault && chip(MILD_CODES.test(fault) ? "warn" : "bad", fault), status && small(`status ${status}`)),
    cell(reason, last.vendor_request_id && small(`vendor's id ${last.vendor_request_id}`), ...attemptLines(failure)),
  );
}

function drawLog(lines) {
  const items = lines.toReversed().map((line) => ({ name: line.message, ...line }));
  drawItems("log", items, ({ time, level, message }) =>
    element("tr", "", timeCell(time), cell(chip(LEVEL_TONES[level] ?? "quiet", level)), cell(message)),
  );
}

function drawFailures({ kept, matching, failures }) {
  const whenEmpty = searchText()
    ? `None of the ${plural(kept, "failure")} kept here matches. The access log has older ones, and every success.`
    : "No request has failed since rawproxy started.";
  drawRows("failures", failures.map(failureRow), matching, whenEmpty);
}
