// The thread on screen. Leaving it only stops the reading: its run goes on.

import { request } from "./api.js";
import { byId } from "./dom.js";
import { announce, showProblem } from "./notices.js";
import { scrollToEnd } from "./scroll.js";
import { rejoinRun, startRun } from "./stream.js";
import { outcomeOf, Turn } from "./turn.js";

const UNFINISHED = { status: "incomplete", reason: "interrupted" };

export class Conversation {
  title = null;
  agent = null; // the one that answered last
  running = false;
  ready = true; // false until it is known which thread and run a message or a stop is for
  #streamId = null;
  #leaving = new AbortController();
  #onChange;
  #retry;

  /** `onChange` is called when any of the public fields may have changed. */
  constructor(threadId, { onChange, retry }) {
    this.threadId = threadId;
    this.#onChange = onChange;
    this.#retry = retry;
    byId("turns").replaceChildren();
  }

  leave() {
    this.#leaving.abort();
  }

  /** Shows the stored thread, and rejoins its run if it has one. */
  async load() {
    this.#update({ ready: false });
    try {
      let thread = await this.#fetch();
      const run = thread.activeStreamId && (await this.#rejoin(thread.activeStreamId));
      // By its first event, a run has stored its question. It may not have done so before.
      if (thread.activeStreamId) thread = await this.#fetch();
      this.#show(thread, run);
    } catch (error) {
      if (this.#leaving.signal.aborted) return;
      showProblem(`The thread could not be opened. ${error.message}`);
      if (error.status === 404) this.#update({ threadId: null });
    }
    this.#update({ ready: true });
  }

  /** Resolves once the server has the message, and rejects if it was refused. */
  async send(message, agent) {
    const turn = this.#addTurn(message);
    scrollToEnd();
    this.#update({ ready: false });
    try {
      const body = { message, agent, threadId: this.threadId ?? undefined };
      const run = await begin(startRun(body, this.#leaving.signal));
      this.threadId = run.threadId ?? null;
      this.#follow(run, turn, agent);
    } catch (error) {
      turn.element.remove();
      if (!this.#leaving.signal.aborted) throw error;
    } finally {
      this.#update({ ready: true });
    }
  }

  async stop() {
    try {
      await request("POST", "cancel", { streamId: this.#streamId });
    } catch (error) {
      showProblem(`The answer could not be stopped. ${error.message}`);
    }
  }

  async #fetch() {
    const thread = await request("GET", `threads/${encodeURIComponent(this.threadId)}`);
    this.#leaving.signal.throwIfAborted();
    return thread;
  }

  async #rejoin(streamId) {
    try {
      return await begin(rejoinRun(streamId, this.#leaving.signal));
    } catch (error) {
      if (error.status !== 404) throw error;
      return null;
    }
  }

  #show({ title, messages }, run) {
    const stored = byTurn(messages);
    // The replay has all of the run's steps, so those that are stored already are left out.
    const ofRun = ({ outcome }) => outcome?.id.endsWith(run.streamId.slice(-12));
    const live = run && (stored.find(ofRun) ?? stored.at(-1));
    byId("turns").replaceChildren();
    for (const entry of stored) {
      const turn = this.#addTurn(entry.question);
      if (entry === live) {
        this.#follow(run, turn);
      } else {
        for (const message of entry.replies) turn.addStored(message);
        // Earlier turns with no outcome may be history that a Responses caller brought along.
        turn.end(entry.outcome ?? (entry === stored.at(-1) ? UNFINISHED : {}));
      }
    }
    scrollToEnd();
    this.#update({ title, agent: stored.at(-1)?.outcome?.agent });
  }

  async #follow({ streamId, events }, turn, agent) {
    this.#streamId = streamId;
    this.#update({ running: true });
    let lost = false;
    try {
      for await (const event of events) {
        turn.addLive(event);
        if (event.type === "appkit.approval_pending") scrollToEnd();
        if (event.response) {
          turn.end(outcomeOf(event.response, agent));
          announce(event.response.error?.message ?? turn.text);
        }
      }
    } catch (error) {
      if (this.#leaving.signal.aborted) return;
      turn.end({ status: "failed", error: `The answer was lost. ${error.message}` });
      lost = error.status === 404;
    }
    if (this.#streamId !== streamId) return; // a newer message has taken over
    this.#update({ running: false });
    if (lost && this.threadId) await this.load(); // the thread has all that was kept
  }

  #addTurn(question) {
    const turn = new Turn(question, this.#retry);
    byId("turns").append(turn.element);
    return turn;
  }

  #update(fields) {
    Object.assign(this, fields);
    if (!this.#leaving.signal.aborted) this.#onChange();
  }
}

/** Waits for a run's first event, which names its stream and its thread. */
async function begin(events) {
  const { value } = await events.next();
  return { ...value.data, events };
}

function byTurn(messages) {
  const turns = [];
  for (const message of messages) {
    const asks = message.role === "user";
    if (asks || !turns.length || turns.at(-1).outcome) {
      turns.push({ question: asks ? message.content : "", replies: [] });
    }
    if (!asks) turns.at(-1).replies.push(message);
    turns.at(-1).outcome = message.outcome;
  }
  return turns;
}
