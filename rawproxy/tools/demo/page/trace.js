// What was measured of one stream. An event costs the same however many came before it.

const MAX_POINTS = 1200;
// After a vendor's finish, rawproxy may wait a second for its usage. So only a longer last silence is the vendor's.
export const LONG_SILENCE_MS = 2000;

export class Trace {
  /** The plot's steps, as {ms, chars}. */
  points = [];
  /** How long the stream has run. */
  ms = 0;
  chars = 0;
  events = 0;
  piece = 0;
  first = null;
  #last = null; // When the latest output came.
  #gap = 0;
  #grain = 0; // Steps that are closer than this are drawn as one.

  /** The time since the last output. */
  get silence() {
    return this.ms - (this.#last ?? this.ms);
  }

  /** The longest wait between two outputs. A long silence also counts while it lasts, and if the stream ends in it. */
  get gap() {
    return Math.max(this.#gap, this.silence >= LONG_SILENCE_MS ? this.silence : 0);
  }

  /** Leaves the time since the last output out of the gaps, because rawproxy spent it gathering what it was sent. */
  excuseSilence() {
    if (this.#last !== null) this.#last = this.ms;
  }

  /** Ends the plot at the last output, unless a long silence followed. */
  end() {
    if (this.silence < LONG_SILENCE_MS) this.ms -= this.silence;
  }

  /** Notes output of that many characters, at `ms`. */
  add(size) {
    this.#gap = Math.max(this.#gap, this.silence);
    this.first ??= this.ms;
    this.#last = this.ms;
    this.chars += size;
    this.events += 1;
    this.piece = Math.max(this.piece, size);
    this.#step({ ms: this.ms, chars: this.chars });
    if (this.points.length <= MAX_POINTS) return;
    this.#grain = (2 * this.ms + 1) / MAX_POINTS;
    for (const point of this.points.splice(0)) this.#step(point);
  }

  #step(point) {
    const last = this.points.at(-1);
    if (last && point.ms - last.ms < this.#grain) last.chars = point.chars;
    else this.points.push(point);
  }
}
