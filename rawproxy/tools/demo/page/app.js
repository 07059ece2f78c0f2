// The controls: which model is asked, which fault is provoked, and with whose token.

import { compare } from "./bytes.js";
import { droppedStream, listModels, stream, transcript } from "./gateway.js";
import { Pane } from "./pane.js";
import { draw } from "./plot.js";

const SIMULATED = {
  "demo-d": ["lumpy", "sends irregular lumps, at times hundreds of characters, in a JSON shape of its own."],
  "demo-a": ["well behaved", "sends a token at a time, so there is little to smooth: its tokens are only merged."],
  "demo-b": ["never hangs up", "sends 2 to 4 tokens at a time, and then neither says [DONE] nor closes."],
  "demo-c": ["cuts characters", "cuts its bytes mid-character and sends empty events. Both panes get whole text."],
};
const FAILOVER = "demo-failover";
const OTHER = "*"; // The value of "Another model…". No model has this name.
const FAULT_CODES = { limit: "RATE_LIMIT", cut: "TRUNCATED", silence: "TIMEOUT" };
const STORIES = {
  failover: () =>
    "demo-b answers 200 OK with a rate limit hidden in the body. Nothing has been said yet, so rawproxy moves on to " +
    "the route’s next target, demo-d. The reader never sees the failure.",
  limit: (vendor) =>
    `${vendor} refuses in its own way, and this route has no other target. Every vendor’s refusal becomes the same code.`,
  cut: (vendor) =>
    `${vendor} drops the connection partway. Starting over would repeat words, so rawproxy delivers the text so far, ` +
    "and then says that it is not whole.",
  silence: (vendor) =>
    `${vendor} goes quiet partway, and keeps the connection open. After this route’s idle timeout of 3 s, rawproxy ` +
    "gives up and says why.",
  drop: (vendor) =>
    "The page drops its connection after the first words, as a phone does when it changes network, and comes back a " +
    `second later. rawproxy has kept reading ${vendor}, and sends what was missed. Nothing is lost or paid for twice.`,
};

const $ = (selector) => document.querySelector(selector);
const panes = { off: new Pane($("#off")), smooth: new Pane($("#smooth")) };
let token = "";
let asking = new AbortController();
let asked = ""; // How the latest run was read, with its model and question.
let listedModels = [];
let frame = 0;

function say(selector, text) {
  $(selector).textContent = text;
  $(selector).hidden = !text;
}

function redraw() {
  const { off, smooth } = panes;
  for (const pane of [off, smooth]) pane.render();
  const scale = {
    ms: Math.max(3000, off.trace.ms, smooth.trace.ms),
    chars: Math.max(400, off.trace.chars, smooth.trace.chars),
  };
  draw(off.plot, off.trace, smooth.trace, scale);
  draw(smooth.plot, smooth.trace, off.trace, scale);
  const running = off.running || smooth.running;
  $("#stop").disabled = !running;
  cancelAnimationFrame(frame);
  if (running) frame = requestAnimationFrame(redraw);
}

async function ask(model, story = "", read = stream) {
  const question = $("#question").value;
  const isRepeat = asked === `${read.name} ${model} ${question}` && (panes.off.running || panes.smooth.running);
  if (isRepeat || !$("#question").reportValidity()) return;
  asked = `${read.name} ${model} ${question}`;
  asking.abort();
  const { signal } = (asking = new AbortController());
  say("#about", description(model));
  say("#story", story);
  $("#bytes").hidden = true;
  const runs = Object.entries(panes).map(([mode, pane]) => pane.show(read(`${model}@${mode}`, question, token, signal)));
  redraw();
  bringIntoView(story ? $("#story") : $(".panes"));
  const [unsmoothed] = await Promise.all(runs);
  if (signal.aborted) return;
  if (!wentAsScripted(model, unsmoothed.last)) {
    say("#story", ""); // rawproxy refused the request itself, or the connection broke. The panes say which.
    if (unsmoothed.last?.code === "UNAUTHORIZED") {
      await signIn(token); // The config has changed since the page was opened.
      $("#token").focus();
    }
  } else if (model !== FAILOVER) {
    const theirs = await transcript(model, question, token).catch(() => null);
    if (theirs && !signal.aborted) compare(model.split(":")[0], theirs, unsmoothed);
  }
}

/** Whether a simulated vendor was reached, and the stream ended as that vendor's script should make it. */
function wentAsScripted(model, last) {
  const [vendor, fault] = model.split(/:(.*)/);
  if (!isSimulated(vendor) && model !== FAILOVER) return false;
  return fault ? last?.type === "error" && last.code === FAULT_CODES[fault] : last?.type === "done";
}

/** On a small screen the answers start out of sight. */
function bringIntoView(first) {
  if ($("#smooth .text").getBoundingClientRect().bottom > innerHeight) first.scrollIntoView({ block: "start" });
}

const isSimulated = (model) => Object.hasOwn(SIMULATED, model);
const chosenModel = () => ($("#model").value === OTHER ? $("#name").value.trim() : $("#model").value);

function askChosen() {
  if ($("#ask").reportValidity()) ask(chosenModel());
}

function provoke(fault) {
  const vendor = isSimulated($("#model").value) ? $("#model").value : "demo-d";
  const story = STORIES[fault](vendor);
  if (fault === "drop") ask(vendor, story, droppedStream);
  else ask(fault === "failover" ? FAILOVER : `${vendor}:${fault}`, story);
}

function describeModel() {
  const isOther = $("#model").value === OTHER;
  $("#other").hidden = !isOther;
  $("#name").required = isOther;
  say("#about", chosenModel() && description(chosenModel()));
}

function description(model) {
  const [vendor] = model.split(":");
  if (isSimulated(vendor)) return `${vendor} is simulated. It ${SIMULATED[vendor][1]}`;
  if (model === FAILOVER) return `${model} is simulated. It is a route that tries demo-b, and then demo-d.`;
  const twice = "each question is sent twice, so a vendor that charges for it will do so twice.";
  if (listedModels.includes(model)) return `${model} is from your config: ${twice}`;
  return `${model} is not among the listed models. If a wildcard route takes it, ${twice}`;
}

function group(label, options) {
  const made = Object.assign(document.createElement("optgroup"), { label });
  made.append(...options);
  return options.length ? [made] : [];
}

/** `listed` is null until there is a good token. */
function offer(listed) {
  const models = (listedModels = listed ?? []);
  const chosen = $("#model").value;
  const simulated = Object.keys(SIMULATED).filter((model) => models.includes(model));
  const real = models.filter((model) => !isSimulated(model) && model !== FAILOVER);
  $("#model").replaceChildren(
    ...group("Simulated", simulated.map((model) => new Option(`${model} · ${SIMULATED[model][0]}`, model))),
    ...group("From your config", real.map((model) => new Option(model, model))),
    ...(listed ? [new Option("Another model…", OTHER)] : []),
  );
  if (models.includes(chosen)) $("#model").value = chosen;
  for (const button of document.querySelectorAll("#send, [data-question]")) button.disabled = !listed;
  for (const button of document.querySelectorAll("[data-fault]")) button.disabled = !models.includes(FAILOVER);
  describeModel();
}

async function signIn(offered) {
  if (!/^[!-~]*$/.test(offered)) {
    $("#sign-in").hidden = false;
    say("#problem", "A token has only ASCII letters, digits and marks, and no spaces. Copy it again.");
    return;
  }
  token = offered;
  try {
    const models = await listModels(token);
    if (models !== null) sessionStorage.setItem("token", token); // It lasts as long as this tab.
    offer(models);
    $("#sign-in").hidden = models !== null && !token;
    const wanted = token ? "That token is not one of this gateway’s." : "This gateway needs a token.";
    const hint = `${wanted} Open the link that the demo printed, or enter a client’s token.`;
    say("#problem", models === null ? hint : "");
  } catch (error) {
    const reason = error instanceof TypeError ? "the demo does not answer. Is it still running?" : error.message;
    say("#problem", `Could not list the models: ${reason}`);
  }
}

/** The printed link has a token in its fragment. It is kept for this tab, and out of the address bar and history. */
function signInFromLink() {
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  if (linked) {
    sessionStorage.setItem("token", linked);
    history.replaceState(null, "", location.pathname);
  }
  signIn(sessionStorage.getItem("token") ?? "");
}

function onSubmit(selector, action) {
  $(selector).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

/** Each run may be billed, and a quick one is over before a double click is. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreSecondClick, { capture: true });
onSubmit("#ask", askChosen);
onSubmit("#sign-in", () => signIn($("#token").value.trim()));
$("#model").addEventListener("change", describeModel);
$("#name").addEventListener("input", describeModel);
$("#stop").addEventListener("click", () => asking.abort());
for (const button of document.querySelectorAll("[data-fault]")) {
  button.addEventListener("click", () => provoke(button.dataset.fault));
}
for (const button of document.querySelectorAll("[data-question]")) {
  button.addEventListener("click", () => {
    $("#question").value = button.dataset.question;
    askChosen();
  });
}
addEventListener("resize", redraw);
addEventListener("hashchange", signInFromLink);
redraw();
signInFromLink();
