// Reads a run's events, each once and in order, however often the connection is cut.

import { ApiError, open } from "./api.js";

const ENDINGS = ["response.completed", "response.incomplete", "response.failed"];
const SILENCE_MS = 30_000; // three missed heartbeats
const FIRST_WAIT_MS = 250;
const LONGEST_WAIT_MS = 5000;

export function startRun(body, signal) {
  return follow(() => open("POST", "chat", body, signal), signal);
}

export function rejoinRun(streamId, signal) {
  return follow(() => open("GET", `streams/${streamId}`, undefined, signal), signal);
}

/** Adds two events of the page's own: `disconnected` and `reconnected`. */
async function* follow(connect, signal) {
  let response = await connect();
  let streamId, last;
  for (;;) {
    for await (const event of read(response)) {
      signal.throwIfAborted();
      streamId ??= event.data.streamId;
      last = event.sequence_number;
      yield event;
      if (ENDINGS.includes(event.type)) return;
    }
    signal.throwIfAborted();
    if (!streamId) throw new ApiError("The connection was lost before the answer began.");
    yield { type: "disconnected" };
    response = await reconnect(`streams/${streamId}?after=${last}`, signal);
    yield { type: "reconnected" };
  }
}

async function reconnect(path, signal) {
  for (let wait = FIRST_WAIT_MS; ; wait = Math.min(2 * wait, LONGEST_WAIT_MS)) {
    await new Promise((resolve) => setTimeout(resolve, wait));
    signal.throwIfAborted();
    try {
      return await open("GET", path, undefined, signal);
    } catch (error) {
      if (error.status >= 400 && error.status < 500 && error.status !== 429) throw error;
    }
  }
}

/** The events of one connection, until it closes, breaks or falls silent. */
async function* read(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const watchdog = setTimeout(() => reader.cancel(), SILENCE_MS);
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    clearTimeout(watchdog);
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}
