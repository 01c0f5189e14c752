// Things that the server knows. Each load replaces all that the page had of them.

import { request } from "./api.js";
import { changed } from "./changes.js";

export class Remote {
  value = null;
  error = null; // of the latest load; `value` is then from an earlier one
  #fetch;
  #started = 0;
  #finished = 0;

  constructor(fetch) {
    this.#fetch = fetch;
  }

  /** Never rejects. Resolves to false if a newer load has overtaken this one, which is dropped. */
  async load(...args) {
    const number = ++this.#started;
    const result = await this.#fetch(...args).then(
      (value) => ({ value, error: null }),
      (error) => ({ error }),
    );
    if (number < this.#finished) return false;
    this.#finished = number;
    Object.assign(this, result);
    changed();
    return true;
  }
}

/** The first items of a paged route. They are always read from the top, so none is skipped. */
export class Listing extends Remote {
  query = {};
  #step;
  #wanted;

  /** Pages of large items come short. With `onePageAStep`, more are not read to make up for it. */
  constructor(path, field, step, { largestPage = 1000, onePageAStep = false } = {}) {
    super(() => {
      const pages = onePageAStep ? this.#wanted / step : Infinity;
      return firstItems(path, field, this.query, this.#wanted, largestPage, pages);
    });
    this.#step = this.#wanted = step;
  }

  get items() {
    return this.value?.items ?? [];
  }

  showMore() {
    this.#wanted += this.#step;
    return this.load();
  }
}

async function firstItems(path, field, query, wanted, largestPage, pages) {
  const items = [];
  for (let cursor = ""; ;) {
    const limit = Math.min(wanted - items.length, largestPage);
    const page = await request(
      "GET",
      `${path}?${new URLSearchParams({ ...query, limit, cursor })}`,
    );
    items.push(...page[field]);
    cursor = page.nextCursor;
    const isEnough = items.length >= wanted || --pages === 0;
    if (!cursor || isEnough) return { ...page, items, query, hasMore: !!cursor };
  }
}
