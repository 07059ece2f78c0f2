// The vendors' side: each target's verdict and plots, and then replicas, queues and keys.
"use strict";

const RECENT_S = 60; // The figures cover this much of the history, as the verdicts do.
// These only colour the figures. The verdicts come from observe/verdicts.py, which has the same thresholds.
const STUTTER_S = 0.5;
const FAILING_SHARE = 0.1;
const SLOW_START_S = 3; // This has no verdict, since a model that thinks in silence is rightly slow to start.

const SVG = "http://www.w3.org/2000/svg";
const VERDICT_TONES = { resting: "bad", failing: "bad", silent: "bad", steady: "good", "in use": "quiet", idle: "quiet" };
const REPLICA_TONES = { resting: "bad", silent: "bad", trial: "warn", removed: "quiet", ready: "good" };
const KEY_TROUBLES = { RATE_LIMIT: "rate-limited", AUTH_FAILED: "refused", QUOTA_EXCEEDED: "out of credit" };

const restingFor = ({ rests_s }) => `resting for ${Math.ceil(rests_s)} s`;

// Each column of the table of targets is an object with these members. `steps` are some steps of the history: one for
// a bar of the plot, or the last minute's for the figure.
//   value(steps)   the figure or the bar, or null if there is none
//   worst(steps)   a pale bar behind it (optional)
//   note(steps)    small text under the figure
//   now(target)    a [figure, note] about running streams, to show in place of those two (optional)
//   tone(value)    the figure's colour (optional)
//   show(value)    the figure as text
//   minScale       the lowest top that the plot may have

function timeColumn(name) {
  const worst = (steps) => largest(steps, `${name}_max`);
  return {
    value: (steps) => ratio(sum(steps, `${name}_sum`), sum(steps, `${name}s`)),
    worst,
    note: (steps) => (worst(steps) ? `worst ${seconds(worst(steps))}` : ""),
    show: seconds,
    minScale: 1,
  };
}

const FIRST_TOKEN = {
  ...timeColumn("first_token"),
  now: ({ verdict, first_token_wait_s: wait }) => (verdict === "silent" && wait ? [wait, "still waiting"] : null),
  tone: (wait) => (wait >= SLOW_START_S ? "warn" : ""),
};
const GAP = {
  ...timeColumn("gap"),
  now: ({ verdict, longest_gap_s: gap }) => (verdict !== "steady" && gap >= STUTTER_S ? [gap, "still running"] : null),
  tone: (gap) => (gap >= STUTTER_S ? "warn" : ""),
};
const ERRORS = {
  value: (steps) => ratio(sum(steps, "errors"), sum(steps, "attempts")),
  note: (steps) => steps.findLast((step) => step.last_error)?.last_error ?? `of ${count(sum(steps, "attempts"))}`,
  tone: (share) => (share >= FAILING_SHARE ? "bad" : ""),
  show: percent,
  minScale: 1,
};
const OPEN = {
  value: (steps) => largest(steps, "open"),
  now: ({ open_streams }, steps) => [open_streams, `peak ${count(Math.max(open_streams, largest(steps, "open")))}`],
  show: count,
  minScale: 5,
};
const COLUMNS = [FIRST_TOKEN, GAP, ERRORS, OPEN];

// Rounds up to the next of 1, 2, 5, 10, 20 and so on, so that a plot's scale seldom moves.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].find((factor) => factor * power >= value) * power;
}

function plot(column, steps, scale) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", `0 0 ${steps.length} 100`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  for (const layer of ["worst", "value"].filter((name) => column[name])) {
    const heights = steps.map((step) => (100 * column[layer]([step])) / scale);
    const bars = heights.map((height, x) => (height ? `M${x} 100v-${Math.max(height, 3)}h.8V100z` : ""));
    const path = svg.appendChild(document.createElementNS(SVG, "path"));
    path.setAttribute("class", layer);
    path.setAttribute("d", bars.join(""));
  }
  return svg;
}

function verdictText(target) {
  const silence = Math.max(target.silence_s, target.first_token_wait_s);
  if (target.verdict === "resting") return restingFor(target);
  if (target.verdict === "silent" && silence >= 1) return `silent for ${Math.floor(silence)} s`;
  return target.verdict;
}

function columnCell(column, { target, steps, recent }, scale) {
  const [value, note] = column.now?.(target, recent) ?? [column.value(recent), column.note(recent)];
  const shown = element("b", "", value === null ? "–" : column.show(value));
  return element("td", column.tone?.(value), shown, small(value === null ? "" : note), plot(column, steps, scale));
}

function targetRow(item, scales) {
  const { name, target, tone } = item;
  const verdict = chip(tone, verdictText(target));
  const heading = element("th", "", element("div", "", name), verdict, ...target.remarks.map(small));
  return element("tr", tone, heading, ...COLUMNS.map((column, index) => columnCell(column, item, scales[index])));
}

// The config's order is kept while all rows fit. Past that, trouble must not be among the rows that are left off.
function troubleFirst(items) {
  const rank = ({ tone }) => ({ bad: 0, warn: 1 })[tone] ?? 2;
  return items.length > FIRST_ROWS ? items.toSorted((a, b) => rank(a) - rank(b)) : items;
}

function drawTargets(targets, history) {
  const recentSteps = RECENT_S / history.step_s;
  const padding = Array(Math.max(recentSteps - history.steps.length, 0)).fill({});
  const allSteps = [...padding, ...history.steps];
  const items = Object.entries(targets).map(([name, target]) => {
    const steps = allSteps.map((step) => step[name] ?? {});
    return { name, target, steps, recent: steps.slice(-recentSteps), tone: VERDICT_TONES[target.verdict] ?? "warn" };
  });
  // All of a column's plots have one scale, so that targets can be compared.
  const scales = COLUMNS.map(({ worst, value, minScale }) =>
    roundUp(Math.max(minScale, ...items.map(({ steps }) => (worst ?? value)(steps)))),
  );
  document.querySelectorAll("#targets thead small").forEach((label, index) => {
    setText(label, `0–${COLUMNS[index].show(scales[index])}`);
  });
  const minutes = Number(((allSteps.length * history.step_s) / 60).toFixed(1));
  setText(
    $("#legend"),
    `Figures are the last minute's means, and only streams are timed. Plots cover ${plural(minutes, "minute")}; ` +
      "pale bars are the worst stream.",
  );
  const rowOf = (item) => targetRow(item, scales);
  drawItems("targets", troubleFirst(items), rowOf, "The config has no model route with a target.");
}

function replicaRow({ target, address, tone, replica }) {
  const state = chip(tone, replica.rests_s ? restingFor(replica) : replica.state);
  const numbers = [replica.open_streams, replica.requests, replica.failures_in_a_row];
  const heading = element("th", "", address, small(target));
  return element("tr", "", heading, cell(state), ...numbers.map((number) => cell(figure(count(number)))));
}

function drawReplicas(targets) {
  const items = [];
  for (const [target, { replicas = {} }] of Object.entries(targets)) {
    for (const [address, replica] of Object.entries(replicas)) {
      items.push({ name: `${target} ${address}`, target, address, replica, tone: REPLICA_TONES[replica.state] });
    }
  }
  const tally = Object.keys(REPLICA_TONES).flatMap((state) => {
    const number = items.filter(({ replica }) => replica.state === state).length;
    return number ? [`${count(number)} ${state}`] : [];
  });
  setText($("#replica-states"), tally.join(", "));
  drawItems("replicas", troubleFirst(items), replicaRow);
}

function drawFleet({ queues, hedges, resumes }, history) {
  const items = Object.entries(queues).map(([provider, { waiting, longest_wait_s }]) => ({
    name: `Queue for ${provider}`,
    value: `${count(waiting)} waiting`,
    detail: [waiting ? `longest ${seconds(longest_wait_s)}` : "–"],
  }));
  for (const [route, waits] of valuesByName(history.waits)) {
    const queued = sum(waits, "count");
    const detail = [`mean ${seconds(sum(waits, "sum") / queued)}`, `worst ${seconds(largest(waits, "max"))}`];
    items.push({ name: `Queued on ${route}`, value: `${count(queued)} a minute`, detail });
  }
  for (const [name, results] of Object.entries({ Hedges: hedges, Resumes: resumes })) {
    const total = Object.values(results).reduce((a, b) => a + b);
    const detail = Object.entries(results).map(([result, number]) => `${count(number)} ${result}`);
    if (total) items.push({ name, value: `${brief(total)} in all`, detail });
  }
  drawItems("fleet", items, ({ name, value, detail }) =>
    element("tr", "", element("th", "", name), cell(figure(value)), cell(...detail.map(figure))),
  );
}

function keyChip(key) {
  if (key.dead) return chip("bad", `#${key.position} dead: ${KEY_TROUBLES[key.code]}`);
  if (key.state === "ready") return chip("good", `#${key.position} ready`);
  return chip("warn", `#${key.position} ${KEY_TROUBLES[key.code]}, ${restingFor(key)}`);
}

function drawKeys(providers) {
  const items = Object.entries(providers)
    .filter(([, keys]) => keys.length)
    .map(([name, keys]) => ({ name, keys, tone: keys.some((key) => key.code) ? "warn" : "" }));
  drawItems("keys", troubleFirst(items), ({ name, keys }) =>
    element("tr", "", element("th", "", name), cell(...keys.map(keyChip))),
  );
}
