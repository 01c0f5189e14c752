// Shows markdown, which the server renders.
//
// While a text grows, only its last two blocks can still change, so only they are sent again.
// Whatever the server has not rendered is shown as plain text. One request is made at a time.

import { request } from "./api.js";
import { copyButton, h } from "./dom.js";

const MAX_TEXTS = 50; // the limits of one request
const MAX_CHARS = 150_000;
const OPEN_BLOCKS = 2; // "1. a\n\n2" is a list and a paragraph only until the next "." comes
const PAUSE_MS = 80;
const CHARS_PER_MS = 50; // so that one huge block is sent again less often
const RETRY_MS = 2000;

const trust = { createHTML: (html) => html };
const policy = window.trustedTypes?.createPolicy("markdown", trust) ?? trust;

const waiting = new Set();
let busy = false;

export class Markdown {
  element = h("div.markdown");
  source = ""; // from the first open block on
  growing = false;
  #open = [];
  #plain = null;
  #declined = false;

  constructor(text) {
    this.#take(text);
  }

  append(text) {
    this.growing = true;
    this.#take(text);
  }

  #take(text) {
    this.source += text.replaceAll("\r", "");
    this.#plain?.append(text);
    if (this.#declined) return;
    waiting.add(this);
    if (!busy) renderWaiting();
  }

  /** Takes the server's blocks for the first `length` characters of the source. */
  show(blocks, length) {
    const elements = blocks.map(({ html }) => build(html));
    this.#replaceOpen(elements);
    this.#open = elements.slice(-OPEN_BLOCKS);
    this.#plain = null;
    const settledLines = blocks.at(-OPEN_BLOCKS)?.line ?? 0;
    const lines = this.source.slice(0, length).split("\n");
    this.source = lines.slice(settledLines).join("\n") + this.source.slice(length);
  }

  showPlain({ forGood }) {
    this.#declined = forGood;
    this.#plain = h("p.plain", { dir: "auto" }, this.source);
    this.#replaceOpen([this.#plain]);
    this.#open = [this.#plain];
  }

  #replaceOpen(elements) {
    for (const element of this.#open) element.remove();
    for (const element of elements) this.element.append(element);
  }
}

async function renderWaiting() {
  busy = true;
  await null; // lets a whole thread join the queue
  while (waiting.size) {
    const pause = await render(nextBatch());
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
  busy = false;
}

/** The newest texts go first, because they are the ones in view. */
function nextBatch() {
  const batch = [];
  let room = MAX_CHARS;
  for (const text of [...waiting].reverse()) {
    if (text.source.length > MAX_CHARS) {
      waiting.delete(text);
      text.showPlain({ forGood: true });
    } else if (batch.length < MAX_TEXTS && text.source.length <= room) {
      waiting.delete(text);
      batch.push(text);
      room -= text.source.length;
    }
  }
  return batch;
}

/** Resolves to how long to wait before the next request. */
async function render(batch) {
  const texts = batch.map((text) => text.source);
  try {
    const { rendered } = await request("POST", "markdown", { texts });
    batch.forEach((text, i) => {
      if (rendered[i]) text.show(rendered[i], texts[i].length);
      else text.showPlain({ forGood: true });
    });
  } catch (error) {
    const forGood = error.status >= 400 && error.status < 500;
    for (const text of batch) {
      text.showPlain({ forGood });
      if (!forGood) waiting.add(text);
    }
    return RETRY_MS;
  }
  const growing = batch.filter((text) => text.growing).map((text) => text.source.length);
  return growing.length ? PAUSE_MS + Math.max(...growing) / CHARS_PER_MS : 0;
}

function build(html) {
  const template = h("template", { innerHTML: policy.createHTML(html) });
  const block = template.content.firstElementChild;
  block.dir = "auto";
  const holder = h("div", {}, block);
  for (const table of holder.querySelectorAll("table")) wrap(table, h("div.table"));
  for (const pre of holder.querySelectorAll("pre")) {
    const language = pre.firstElementChild.className.replace("language-", "");
    const copy = copyButton("Copy code", () => pre.textContent);
    wrap(pre, h("div.code", {}, h("div.caption", {}, h("span", {}, language), copy)));
  }
  return holder.firstElementChild;
}

function wrap(element, wrapper) {
  element.replaceWith(wrapper);
  wrapper.append(element);
}
