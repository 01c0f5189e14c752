// Reads a run's events into its turn, each once and in order, however often the connection is cut.

import { backOff, open, parseExactly, sleep } from "./api.js";
import { changed } from "./changes.js";
import { claimStream, mayHoldStream } from "./tabs.js";

const SILENCE_MS = 30_000; // three missed heartbeats
const GLANCE_MS = 400;
const BETWEEN_GLANCES_MS = 1500;

/** One connection to a run's events. */
export class Stream {
  gaveWay = false; // it closed to leave the connection to another tab
  #reader;
  #unfinished = "";
  #heardAt = Date.now();
  #watchdog = setInterval(() => this.#watch(), GLANCE_MS);

  static async start(body, key) {
    return new Stream(await open("POST", "chat", { body, headers: { "Idempotency-Key": key } }));
  }

  static async resume(streamId, after) {
    return new Stream(await open("GET", `streams/${streamId}?after=${after}`));
  }

  constructor(response) {
    this.#reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  }

  /** The next events, or null once it has closed, broken or fallen silent. */
  async read() {
    for (;;) {
      const { value } = await this.#reader.read().catch(() => ({}));
      if (value === undefined) return this.close();
      this.#heardAt = Date.now();
      const lines = value.split("\n");
      lines[0] = this.#unfinished + lines[0];
      this.#unfinished = lines.pop();
      const data = lines.filter((line) => line.startsWith("data: "));
      if (data.length) return data.map((line) => parseExactly(line.slice("data: ".length)));
    }
  }

  close() {
    clearInterval(this.#watchdog);
    this.#reader.cancel().catch(() => {});
    return null;
  }

  #watch() {
    // Not in the middle of an event, or a large one would never get through a slow network.
    this.gaveWay = !mayHoldStream() && !this.#unfinished;
    if (this.gaveWay || Date.now() - this.#heardAt > SILENCE_MS) this.close();
  }
}

/** Follows a run through one connection after another. */
export class Follower {
  #stream;
  #isStopped = false;
  #onEvents;
  #onDoubt;

  /**
   * `stream` is one that is open already, if there is one. `onDoubt` asks the thread what the
   * stream cannot tell, and resolves to whether it got an answer.
   */
  constructor(turn, stream, { onEvents, onDoubt }) {
    this.turn = turn;
    [this.#stream, this.#onEvents, this.#onDoubt] = [stream, onEvents, onDoubt];
    if (document.hasFocus()) claimStream();
    this.#follow();
  }

  get isActive() {
    return !this.#isStopped && this.turn.isRunning;
  }

  stop() {
    this.#isStopped = true;
    this.#stream?.close();
  }

  async #follow() {
    for (let fruitless = 0; this.isActive; fruitless++) {
      const before = this.turn.position;
      await this.#read();
      const gaveWay = this.#stream?.gaveWay && !mayHoldStream();
      this.#stream?.close();
      this.#stream = null;
      if (this.turn.position > before) fruitless = 0;
      if (this.isActive) await (gaveWay ? sleep(BETWEEN_GLANCES_MS) : backOff(fruitless));
    }
  }

  /** One connection, until it ends. */
  async #read() {
    const { turn } = this;
    try {
      this.#stream ??= await Stream.resume(turn.streamId, turn.position);
    } catch (error) {
      turn.set({ isConnected: false });
      const isAnswered = !error.mayPass && (await this.#onDoubt());
      if (isAnswered && error.status === 404) turn.set({ isLost: true });
      return changed();
    }
    if (!turn.isConnected) {
      turn.set({ isConnected: true });
      this.#onDoubt(); // more may have happened meanwhile than this run
      changed();
    }
    while (this.isActive) {
      const events = await this.#stream.read();
      if (!events) return;
      this.#onEvents(events);
    }
  }
}
