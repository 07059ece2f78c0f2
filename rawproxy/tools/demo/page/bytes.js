// A simulated vendor's own bytes beside rawproxy's, and the difference in a sentence.

import { make } from "./pane.js";

const CUT = /\\x[0-9a-f]{2}/; // This is how a transcript shows a byte that is only part of a character.
const EMPTY = /"delta":\{"content":""\}/;
const HIGHLIGHTED = /((?:\\x[0-9a-f]{2})+|"delta":\{"content":""\}|"finish_reason":"stop"|\[DONE\]|event: done|"type":"(?:done|error)")/;
const ENDINGS = {
  END: "The response ends.",
  CUT: "The connection drops.",
  STAY_OPEN: "Nothing more is said, and the connection stays open.",
};

function row(text) {
  const item = make("li", "", "");
  item.append(...text.trim().split(HIGHLIGHTED).map((part, at) => (at % 2 ? make("mark", "", part) : part)));
  return item;
}

const aside = (text) => make("li", "aside", text);
const skipped = (count) => (count > 0 ? [aside(`… ${count} more …`)] : []);

/** The first write, the last, and one example of each oddity. */
function excerpt(writes) {
  const cut = writes.findIndex((write) => CUT.test(write));
  const empty = writes.findIndex((write) => EMPTY.test(write));
  const picked = cut < 0 ? [0, 1, empty] : [cut, cut + 1, empty];
  const shown = [...new Set([...picked, writes.length - 1])].filter((at) => at in writes).sort((a, b) => a - b);
  return shown.flatMap((at, place) => [...skipped(at - (shown[place - 1] ?? -1) - 1), row(writes[at])]);
}

function difference(vendor, { status, writes, ending }, last) {
  if (last?.type !== "done") {
    const refusal = `refused in its own words, with status ${status}`;
    const what = writes.length === 1 ? refusal : ending === "CUT" ? "hung up with no word" : "went quiet with no word";
    return `${vendor} ${what}; rawproxy said so in one error event, with the code ${last?.code}.`;
  }
  const count = (pattern) => writes.filter((write) => pattern.test(write)).length;
  if (count(CUT)) {
    return (
      `${vendor} cut ${count(CUT) / 2} characters in two, sent ${count(EMPTY)} empty events and gave no finish reason; ` +
      "rawproxy sent whole characters, no empty events, and a finish."
    );
  }
  if (ending === "STAY_OPEN") {
    return `${vendor} never said [DONE] and never hung up, so a client could wait for ever; rawproxy saw its finish reason, waited one second for anything more, and said “done”.`;
  }
  return writes.at(-1).includes("[DONE]")
    ? `${vendor} behaved well; rawproxy only put its text in the same small events that every vendor’s comes in.`
    : `${vendor} used a JSON shape and an ending of its own; rawproxy sent the same events as for any other vendor.`;
}

/** `theirs` is the vendor's transcript, and `ours` is what a pane received. */
export function compare(vendor, theirs, { opening, closing, count, last }) {
  const between = skipped(count - opening.length - closing.length);
  document.querySelector("#difference").textContent = difference(vendor, theirs, last);
  document.querySelector("#theirs").replaceChildren(...excerpt(theirs.writes), aside(ENDINGS[theirs.ending]));
  document.querySelector("#ours").replaceChildren(...opening.map(row), ...between, ...closing.map(row), aside(ENDINGS.END));
  document.querySelector("#bytes").hidden = false;
}
