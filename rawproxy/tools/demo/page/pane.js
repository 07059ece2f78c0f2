// One pane: measures a stream as it arrives, and shows it once a frame. Drawing each event would hold up the next,
// and the page would report its own delay as the vendor's.

import { LOST, STOPPED, endingOf } from "./ending.js";
import { LONG_SILENCE_MS, Trace } from "./trace.js";

const BLOCK_CHARS = 2000; // Only the last block is laid out again, so a long answer costs no more than a short one.
const MAX_SHOWN_CHARS = 200_000;
const MAX_CHARS_A_FRAME = 4000;
const KEPT_LINES = 3; // So many of a stream's first and last events are kept, to show beside the vendor's.
const STREAMING = "Streaming…";
const WAITING = "Waiting… The vendor is silent, or is writing a tool call, which rawproxy sends whole.";

export function make(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function outputOf(event) {
  if (event.tool_call) return ["call", `${event.tool_call.name}(${event.tool_call.arguments})`];
  return event.content ? ["answer", event.content] : ["reasoning", event.reasoning ?? ""];
}

export class Pane {
  trace = new Trace();
  #root;
  #text;
  #bottom = 0; // This is where `#follow` last scrolled to.
  #run = null; // The stream that is showing, while it lasts.
  #unshown = []; // What has come but is not drawn yet, as [kind, text].
  #shownChars = 0;

  constructor(root) {
    root.append(document.querySelector("#pane").content.cloneNode(true));
    this.#root = root;
    this.#text = root.querySelector(".text");
    this.plot = root.querySelector(".plot");
  }

  get running() {
    return this.#root.dataset.state === "running";
  }

  /** Takes over from any earlier stream, whose last events are then ignored. Gives what was received. */
  async show(reads) {
    const run = (this.#run = { started: performance.now(), kinds: new Set(), opening: [], closing: [], count: 0 });
    this.trace = new Trace();
    this.#unshown = [];
    this.#text.replaceChildren();
    this.#bottom = this.#shownChars = 0;
    this.#report("running", "", STREAMING);
    try {
      for await (const lines of reads) {
        if (this.#run !== run) return run;
        this.#advance();
        for (const line of lines) this.#take(line, run);
      }
      run.ending = endingOf(run.last, run.kinds, this.trace.silence);
      if (this.#run === run) this.trace.end();
    } catch (error) {
      run.ending = error.name === "AbortError" ? STOPPED : LOST;
    }
    if (this.#run === run) this.render();
    return run;
  }

  render() {
    const run = this.#run;
    if (run && !run.ending) {
      this.#advance(); // The clock runs on between events, so that a silence shows.
      this.#report("running", "", this.trace.silence < LONG_SILENCE_MS ? STREAMING : WAITING);
    }
    const { first, gap, piece, events } = this.trace;
    this.#time("first", first);
    this.#time("gap", events ? gap : null);
    this.#figure("piece", events ? piece : null, "chars");
    this.#figure("events", events || null, "");
    this.#writeSome();
    this.#follow();
    if (run?.ending && !this.#unshown.length) {
      this.#run = null;
      this.#report(...run.ending);
    }
  }

  #advance() {
    this.trace.ms = performance.now() - this.#run.started;
  }

  #take(line, run) {
    const event = (run.last = JSON.parse(line.slice(5)));
    if (run.count++ < KEPT_LINES) run.opening.push(line);
    else run.closing = [...run.closing, line].slice(-KEPT_LINES);
    const [kind, text] = outputOf(event);
    // rawproxy gathers a tool call, or a model's refusal, and sends it whole. That wait says nothing of the vendor's pace.
    if (kind === "call" || event.code === "CONTENT_BLOCKED") this.trace.excuseSilence();
    if (event.type !== "delta" || !text) return;
    if (kind !== "call") this.trace.add([...text].length);
    if (text.trim()) run.kinds.add(kind);
    if (this.#shownChars >= MAX_SHOWN_CHARS) return;
    this.#shownChars += text.length;
    this.#unshown.push([kind, text]);
    if (this.#shownChars >= MAX_SHOWN_CHARS) this.#unshown.push(["aside", "The rest is measured, but not shown."]);
  }

  #writeSome() {
    let count = 0;
    for (let chars = 0; count < this.#unshown.length && chars < MAX_CHARS_A_FRAME; count++) {
      chars += this.#unshown[count][1].length;
    }
    for (const [kind, text] of this.#unshown.splice(0, count)) this.#write(kind, text);
  }

  /** A new block would break the line, so a full block is ended at the next newline, unless that is long in coming. */
  #write(kind, text) {
    const block = this.#text.lastChild;
    const held = block?.className === kind && kind !== "call" ? block.firstChild : null;
    const isFull = held?.length > BLOCK_CHARS && (held.data.endsWith("\n") || held.length > 3 * BLOCK_CHARS);
    if (held && !isFull) held.appendData(text);
    else this.#text.append(make("div", kind, text));
  }

  /** Keeps the newest text in view, unless the reader has scrolled back. */
  #follow() {
    const box = this.#text;
    if (box.scrollTop < this.#bottom - 24) return;
    box.scrollTop = box.scrollHeight;
    this.#bottom = box.scrollTop;
  }

  #time(name, ms) {
    if (ms >= 10_000) this.#figure(name, (ms / 1000).toFixed(1), "s");
    else this.#figure(name, ms && Math.round(ms), "ms");
  }

  #figure(name, value, unit) {
    const parts = value === null ? ["–"] : [value, make("small", "", unit)];
    this.#root.querySelector(`[data-figure=${name}]`).replaceChildren(...parts);
  }

  #report(state, label, detail) {
    this.#root.dataset.state = state;
    const outcome = this.#root.querySelector(".outcome");
    if (outcome.textContent !== label + detail) outcome.replaceChildren(make("b", "", label), make("span", "", detail));
  }
}
