// The vendors' side: each target's verdict and plots, replicas, queues and keys.
"use strict";

const RECENT_S = 60; // what the figures and verdicts cover
const STUTTER_S = 0.5; // a typical stream has a gap this long
const SILENT_S = 1; // an open stream has gone this long without output
const FAILING_SHARE = 0.1;
const SVG = "http://www.w3.org/2000/svg";
const TONES = ["bad", "warn"]; // the worst first
const REPLICA_TONES = { resting: "bad", silent: "bad", trial: "warn", removed: "quiet", ready: "good" };
const KEY_TROUBLES = { RATE_LIMIT: "rate-limited", AUTH_FAILED: "refused", QUOTA_EXCEEDED: "out of credit" };

const restsFor = ({ rests_s }) => `resting for ${Math.ceil(rests_s)} s`;

// A column says what a run of steps comes to. One step makes a bar, and the last minute's make the figure.
function timing(name) {
  const worst = (steps) => most(steps, `${name}_max`);
  const value = (steps) => ratio(sum(steps, `${name}_sum`), sum(steps, `${name}s`));
  const note = (steps) => (worst(steps) ? `worst ${seconds(worst(steps))}` : "");
  return { value, worst, leastTop: 1, show: seconds, note };
}

const FIRST_TOKEN = timing("first_token");
const GAP = {
  ...timing("gap"),
  now: (target) => (target.silence_s >= SILENT_S ? target.silence_s : null),
  tone: (gap) => (gap >= STUTTER_S ? "warn" : ""),
};
const ERRORS = {
  value: (steps) => ratio(sum(steps, "errors"), sum(steps, "attempts")),
  leastTop: 1,
  show: percent,
  note: (steps) => steps.findLast((step) => step.last_error)?.last_error ?? `of ${count(sum(steps, "attempts"))}`,
  tone: (share) => (share >= FAILING_SHARE ? "bad" : ""),
};
const OPEN = {
  value: (steps) => most(steps, "open"),
  now: (target) => target.open_streams,
  leastTop: 5,
  show: count,
  note: (steps) => `peak ${count(most(steps, "open"))}`,
};
const COLUMNS = [FIRST_TOKEN, GAP, ERRORS, OPEN];

// The next of 1, 2, 5, 10... so that the scale seldom moves.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].find((factor) => factor * power >= value) * power;
}

function plot(column, steps, top) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", `0 0 ${steps.length} 100`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  for (const layer of ["worst", "value"].filter((name) => column[name])) {
    const heights = steps.map((step) => (100 * column[layer]([step])) / top);
    const path = svg.appendChild(document.createElementNS(SVG, "path"));
    path.setAttribute("class", layer);
    path.setAttribute("d", heights.map((h, x) => (h ? `M${x} 100v-${Math.max(h, 3)}h.8V100z` : "")).join(""));
  }
  return svg;
}

function verdict(target, recent) {
  if (target.state === "resting") return ["bad", restsFor(target)];
  if (ERRORS.tone(ERRORS.value(recent))) return ["bad", "failing"];
  if (GAP.now(target)) return ["warn", `silent for ${Math.floor(target.silence_s)} s`];
  if (GAP.tone(GAP.value(recent))) return ["warn", "stuttering"];
  if (sum(recent, "lumps") > sum(recent, "gaps")) return ["warn", "answers in one lump"];
  if (target.keys_code) return ["warn", "short of keys"];
  if (GAP.value(recent) !== null) return ["good", "steady"];
  return ["quiet", target.open_streams || sum(recent, "attempts") || sum(recent, "refused") ? "in use" : "idle"];
}

function remarks(target, recent) {
  const [lumps, refused] = [sum(recent, "lumps"), sum(recent, "refused")];
  const scope = target.state === "resting" ? "" : " for some model";
  return [
    target.keys_code && `all its keys are ${KEY_TROUBLES[target.keys_code]}${scope}`,
    target.state === "resting" && !target.keys_code && `after ${plural(target.failures_in_a_row, "failure")} in a row`,
    lumps && `${count(lumps)} of ${plural(lumps + sum(recent, "gaps"), "stream")} came whole`,
    refused && `${plural(refused, "bad request")} from clients`,
  ].filter(Boolean);
}

function targetRow({ name, target, steps, recent, tone, words }, tops) {
  const cells = COLUMNS.map((column, place) => {
    const value = column.now?.(target) ?? column.value(recent);
    const [shown, note] = value === null ? ["–", ""] : [column.show(value), column.note(recent)];
    return element("td", column.tone?.(value), element("b", "", shown), small(note), plot(column, steps, tops[place]));
  });
  const heading = element("th", "", element("div", "", name), chip(tone, words), ...remarks(target, recent).map(small));
  return element("tr", tone, heading, ...cells);
}

// The config's order is kept while all fit. Past that, trouble must not be among the rows that are left off.
function troubleFirst(items) {
  const rank = ({ tone }) => (TONES.includes(tone) ? TONES.indexOf(tone) : TONES.length);
  return items.length > ROWS ? items.toSorted((a, b) => rank(a) - rank(b)) : items;
}

function drawTargets(targets, history) {
  const recentSteps = RECENT_S / history.step_s;
  const all = [...Array(Math.max(recentSteps - history.steps.length, 0)).fill({}), ...history.steps];
  const items = Object.entries(targets).map(([name, target]) => {
    const steps = all.map((step) => step[name] ?? {});
    const recent = steps.slice(-recentSteps);
    const [tone, words] = verdict(target, recent);
    return { name, target, steps, recent, tone, words };
  });
  // A column has one scale, so that targets can be compared.
  const tops = COLUMNS.map(({ worst, value, leastTop }) =>
    roundUp(Math.max(leastTop, ...items.map(({ steps }) => (worst ?? value)(steps)))),
  );
  document.querySelectorAll("#targets thead small").forEach((label, place) => {
    setText(label, `0–${COLUMNS[place].show(tops[place])}`);
  });
  const span = plural(+((all.length * history.step_s) / 60).toFixed(1), "minute");
  setText($("#legend"), `The last minute's means; only streams are timed. Plots cover ${span}, the worst stream pale.`);
  fill("#targets", troubleFirst(items), (item) => targetRow(item, tops), "The config has no model route with a target.");
}

function drawReplicas(targets) {
  const items = Object.entries(targets).flatMap(([target, { replicas = {} }]) =>
    Object.entries(replicas).map(([address, replica]) => {
      return { name: `${target} ${address}`, target, address, tone: REPLICA_TONES[replica.state], ...replica };
    }),
  );
  const tally = Object.keys(REPLICA_TONES).map((state) => [items.filter((item) => item.state === state).length, state]);
  setText($("#replica-states"), tally.flatMap(([number, state]) => (number ? `${count(number)} ${state}` : [])).join(", "));
  fill("#replicas", troubleFirst(items), (item) => {
    const numbers = [item.open_streams, item.requests, item.failures_in_a_row].map((each) => cell(figure(count(each))));
    const state = chip(item.tone, item.rests_s ? restsFor(item) : item.state);
    return element("tr", "", element("th", "", item.address, small(item.target)), cell(state), ...numbers);
  });
}

// The values that a name has in a window of the history.
function gather(steps) {
  const byName = new Map();
  for (const [name, value] of steps.flatMap(Object.entries)) byName.set(name, [...(byName.get(name) ?? []), value]);
  return byName;
}

function drawFleet({ queues, hedges, resumes }, history) {
  const items = Object.entries(queues).map(([provider, { waiting, longest_wait_s }]) => ({
    name: `Queue for ${provider}`,
    value: `${count(waiting)} waiting`,
    detail: [waiting ? `longest ${seconds(longest_wait_s)}` : "–"],
  }));
  for (const [route, waits] of gather(history.waits)) {
    const detail = [`mean ${seconds(sum(waits, "sum") / sum(waits, "count"))}`, `worst ${seconds(most(waits, "max"))}`];
    items.push({ name: `Queued on ${route}`, value: `${count(sum(waits, "count"))} a minute`, detail });
  }
  for (const [name, results] of [["Hedges", hedges], ["Resumes", resumes]]) {
    const total = Object.values(results).reduce((a, b) => a + b);
    const detail = Object.entries(results).map(([result, number]) => `${count(number)} ${result}`);
    if (total) items.push({ name, value: `${brief(total)} in all`, detail });
  }
  fill("#fleet", items, ({ name, value, detail }) =>
    element("tr", "", element("th", "", name), cell(figure(value)), cell(...detail.map(figure))),
  );
}

function keyChip(key) {
  if (key.dead) return chip("bad", `#${key.position} dead: ${KEY_TROUBLES[key.code]}`);
  if (key.state === "ready") return chip("good", `#${key.position} ready`);
  return chip("warn", `#${key.position} ${KEY_TROUBLES[key.code]}, ${restsFor(key)}`);
}

function drawKeys(providers) {
  const items = Object.entries(providers)
    .filter(([, keys]) => keys.length)
    .map(([name, keys]) => ({ name, keys, tone: keys.some((key) => key.code) ? "warn" : "" }));
  fill("#keys", troubleFirst(items), ({ name, keys }) =>
    element("tr", "", element("th", "", name), cell(...keys.map(keyChip))),
  );
}
