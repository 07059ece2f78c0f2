// Says how a stream ended, as [state, label, detail]. Only a whole answer that came on time is "done".

import { LONG_SILENCE_MS } from "./trace.js";

export const LOST = ["failed", "Lost", "The connection to the gateway closed, or could not be opened."];
export const STOPPED = ["stopped", "Stopped", "You closed the stream, which also ends any call to the vendor."];

/** The names of the page's own routes and of the simulated faults mean nothing to the reader. */
const plain = (text) => text.replace(/@(off|smooth)\b/g, "").replace(/\b(demo-[a-d])\/demo-[a-d](:\w+)?/g, "$1");

/** `last` is the stream's last event, and `kinds` has each of "answer", "reasoning" and "call" that it held. */
export function endingOf(last, kinds, silenceMs) {
  if (last?.type === "error") return ["failed", last.code, plain(last.content)];
  if (last?.type !== "done") return LOST;
  const who = last.target;
  if (last.finish === "length") {
    const when = kinds.has("answer") ? "so the answer is not whole" : "before it had begun to answer";
    return ["noted", "Cut short", `${who} reached its limit of tokens, ${when}.`];
  }
  if (kinds.has("call")) {
    const held = "rawproxy holds a call until it is whole, so the figures leave it out.";
    return ["noted", "Tool call", `${who} asked for a tool, which this page does not run. ${held}`];
  }
  if (!kinds.has("answer")) {
    return ["noted", "Empty", `${who} ${kinds.has("reasoning") ? "reasoned, but " : ""}finished with no answer.`];
  }
  if (silenceMs >= LONG_SILENCE_MS) {
    return ["noted", "Ended late", `The stream ended ${(silenceMs / 1000).toFixed(1)} s after the last text from ${who}.`];
  }
  return ["done", "Done", `Answered by ${who}`];
}
