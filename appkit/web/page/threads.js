// The list of the user's threads, newest first.

import { request } from "./api.js";
import { ask } from "./dialog.js";
import { byId, h, iconButton } from "./dom.js";
import { showProblem } from "./notices.js";

const PAGE = 40;
const MAX_TITLE_CHARS = 200;
const DAY_MS = 86_400_000;

export class ThreadList {
  #threads = new Map(); // by id
  #cursor; // undefined before the first page, and null after the last
  #current = null;
  #onChange;
  #onDelete;

  constructor({ onChange, onDelete }) {
    this.#onChange = onChange;
    this.#onDelete = onDelete;
    byId("more-threads").onclick = () => this.#load(this.#cursor);
  }

  titleOf(id) {
    return this.#threads.get(id)?.title;
  }

  select(id) {
    this.#current = id;
    for (const link of byId("threads").querySelectorAll("a")) {
      link.ariaCurrent = link.hash === `#${id}` ? "page" : null;
    }
  }

  /** Reads the newest page again, and keeps the older ones. */
  refresh() {
    return this.#load(null);
  }

  async #load(cursor) {
    await this.#attempt("Your threads could not be listed.", async () => {
      const query = new URLSearchParams({ view: "summary", limit: PAGE, cursor: cursor ?? "" });
      const { threads, nextCursor } = await request("GET", `threads?${query}`);
      for (const thread of threads) this.#threads.set(thread.id, thread);
      if (cursor || this.#cursor === undefined) this.#cursor = nextCursor;
    });
  }

  async #rename({ id, title }) {
    const limits = { required: true, maxLength: MAX_TITLE_CHARS };
    const field = h("input", { value: title, ariaLabel: "Title", ...limits });
    if (!(await ask({ title: "Rename thread", field, action: "Rename" }))) return;
    await this.#attempt("The thread was not renamed.", async () => {
      const renamed = await request("PATCH", `threads/${id}`, { title: field.value });
      this.#threads.get(id).title = renamed.title;
    });
  }

  async #delete({ id, title }) {
    const text = `“${title}” and all its messages will be gone for good.`;
    const question = { title: "Delete this thread?", text, action: "Delete", danger: true };
    if (!(await ask(question))) return;
    await this.#attempt("The thread was not deleted.", async () => {
      await request("DELETE", `threads/${id}`).catch((error) => {
        if (error.status !== 404) throw error;
      });
      this.#threads.delete(id);
      this.#onDelete(id);
    });
  }

  async #attempt(failure, change) {
    try {
      await change();
    } catch (error) {
      return showProblem(`${failure} ${error.message}`);
    }
    this.#draw();
    this.#onChange();
  }

  #draw() {
    const newestFirst = (a, b) => b.updatedAt.localeCompare(a.updatedAt);
    const groups = Map.groupBy([...this.#threads.values()].sort(newestFirst), period);
    const sections = [...groups].flatMap(([name, threads]) => [
      h("h2", {}, name),
      h("ul", {}, threads.map((thread) => this.#row(thread))),
    ]);
    const focused = document.activeElement.closest("#threads li")?.id;
    byId("threads").replaceChildren(...sections);
    if (focused) byId(focused)?.firstChild.focus();
    byId("more-threads").hidden = !this.#cursor;
    this.select(this.#current);
  }

  #row(thread) {
    const title = thread.title || "Untitled";
    return h(
      "li",
      { id: `thread-${thread.id}` },
      h("a", { href: `#${thread.id}`, title, dir: "auto" }, title),
      iconButton("pencil", `Rename ${title}`, () => this.#rename(thread)),
      iconButton("trash", `Delete ${title}`, () => this.#delete(thread)),
    );
  }
}

function period({ updatedAt }) {
  const daysAgo = Math.ceil((new Date().setHours(0, 0, 0, 0) - Date.parse(updatedAt)) / DAY_MS);
  if (daysAgo <= 0) return "Today";
  if (daysAgo === 1) return "Yesterday";
  return daysAgo <= 7 ? "Past week" : "Earlier";
}
