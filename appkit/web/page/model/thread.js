// A thread as the server last told it, kept up to date by its run's events while it is on screen.

import { request } from "./api.js";
import { announce, changed } from "./changes.js";
import { Draft } from "./draft.js";
import { Follower } from "./stream.js";
import { Remote } from "./remote.js";
import { byTurn, Turn, turnKey } from "./turn.js";

export const NEW = "~"; // the key of the empty page

const MILESTONES = /^appkit\.(approval_|waiting|resumed)|^response\.(completed|incomplete|failed)/;

let made = 0;

export class Thread {
  serial = made++; // unlike its key, this never changes
  title = null;
  turns = [];
  isLoaded;
  isGone = false;
  #isShown = false;
  #remote = new Remote((path) => request("GET", path));
  #follower = null;
  #onMilestone;

  /**
   * `key` is the thread's id or, until the server has made one, a name that starts with `NEW`.
   * `onMilestone` is called when the run has done something that other parts of the page show.
   */
  constructor(key, onMilestone) {
    this.key = key;
    this.id = key.startsWith(NEW) ? null : key;
    this.isLoaded = !this.id;
    this.draft = new Draft(this);
    this.#onMilestone = onMilestone;
  }

  /** Of the latest refresh. */
  get error() {
    return this.#remote.error;
  }

  get running() {
    return this.turns.findLast((turn) => turn.isRunning);
  }

  get path() {
    return `threads/${encodeURIComponent(this.id)}`;
  }

  /** Leaving a thread only stops the reading. Its run goes on. */
  show(isShown) {
    this.#isShown = isShown;
    this.#followRun();
  }

  /** Never rejects. Without `whole`, it leaves out the turns before the last finished one. */
  async refresh({ whole = false } = {}) {
    if (!this.id) return;
    const anchor = !whole && this.turns.findLast((turn) => turn.firstMessageId && turn.outcome);
    const query = new URLSearchParams({ steps: "all", from: anchor?.firstMessageId ?? "" });
    if (!(await this.#remote.load(`${this.path}?${query}`))) return;
    if (!this.error) this.#merge(this.#remote.value, whole);
    else if (this.error.status === 404) this.#forget();
    this.#followRun();
    changed();
  }

  /** Takes a run that the page has just started, with the first events of its stream. */
  adopt(question, events, stream) {
    const { threadId, streamId } = events[0].data;
    if (threadId) this.key = this.id = threadId;
    this.isGone = false;
    const turn = this.#turn(turnKey(streamId));
    turn.set({ streamId, question: turn.question ?? question });
    this.#take(turn, events);
    this.#followRun(stream);
    this.refresh(); // the server may have changed the question, or ended the run before it
  }

  #merge({ title, messages, activeStreamId, agent }, whole) {
    const stored = byTurn(messages);
    const unplaced = new Set(this.turns.filter((turn) => !turn.firstMessageId && turn.isKept));
    for (const group of stored) {
      // A store of the user's may not keep the stream's id.
      const running = group === stored.at(-1) && activeStreamId;
      const id = group[0].streamId ?? group.at(-1).outcome?.id ?? (running || group[0].id);
      const turn = this.#turn(turnKey(id), group[0].id, unplaced);
      turn.restore(group);
      unplaced.delete(turn);
    }
    if (activeStreamId) {
      const turn = this.#turn(turnKey(activeStreamId));
      turn.set({ streamId: activeStreamId, agent, isLost: turn.isLost && !whole });
    }
    Object.assign(this, { title, isLoaded: true });
  }

  /** The turn with this key or this first message. A new one goes ahead of those in `later`. */
  #turn(key, messageId, later = new Set()) {
    const isIt = (turn) =>
      turn.firstMessageId && messageId ? turn.firstMessageId === messageId : turn.key === key;
    let turn = this.turns.findLast(isIt);
    if (!turn) {
      const place = this.turns.findIndex((other) => later.has(other));
      this.turns.splice(place < 0 ? this.turns.length : place, 0, (turn = new Turn(key)));
    }
    return turn;
  }

  #forget() {
    Object.assign(this, { id: null, title: null, turns: [] });
    this.#remote.error = null;
    this.isGone = this.isLoaded = true;
  }

  #followRun(stream) {
    const turn = this.#isShown ? this.running : undefined;
    if (this.#follower?.isActive && this.#follower.turn === turn) return stream?.close();
    this.#follower?.stop();
    if (!turn) return stream?.close();
    this.#follower = new Follower(turn, stream, {
      onEvents: (events) => this.#take(turn, events),
      onDoubt: async () => {
        await Promise.all([this.refresh(), this.#onMilestone()]);
        return !this.error;
      },
    });
  }

  #take(turn, events) {
    for (const event of events) turn.apply(event);
    if (events.some(({ type }) => MILESTONES.test(type))) {
      const [waiting] = turn.waitingCalls;
      if (waiting) announce(`Approval needed for ${waiting.name}.`);
      if (turn.outcome) announce(turn.outcome.error ?? turn.text);
      this.#onMilestone();
    } else if (!turn.question && events[0].data?.threadId) {
      this.refresh(); // by its first event, a run has stored its question
    }
    changed();
  }
}
