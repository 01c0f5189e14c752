// All that the page knows, and when it asks again: on focus, on reconnecting, after each action
// of the user's here or in another tab, and now and then while the page is in use.

import { request } from "./api.js";
import { changed, complain } from "./changes.js";
import { draftKeys, forgetDrafts } from "./draft.js";
import { confirm, deliver } from "./outbox.js";
import { Listing, Remote } from "./remote.js";
import { claimStream, onNews, tellTabs } from "./tabs.js";
import { NEW, Thread } from "./thread.js";

const USER = "appkit.user";
const POLL_MS = 15_000;
const RETRY_MS = 3000;
const IN_USE_MS = 5 * 60_000; // after which a tab stops asking, so that the database can sleep

class App {
  config = new Remote(async () => this.#ofSameUser(await request("GET", "config")));
  list = new Listing("threads", "threads", 50);
  usageDays = 30;
  panels = {
    inbox: new Listing("approvals", "approvals", 100, { largestPage: 100 }),
    memories: new Remote(() => request("GET", "memories")),
    usage: new Remote(async () => {
      const days = this.usageDays;
      return { days, ...(await request("GET", `usage?days=${days}`)) };
    }),
    audit: new Listing("audit", "entries", 50, { onePageAStep: true }),
  };
  panel = null; // the name of the one on screen, in place of the thread
  thread = null;
  threads = []; // that one, and those that hold something which the server does not
  #usedAt = Date.now();
  #askedAt = 0;
  #checkedAt = 0;
  #hasResumed = false;

  /** The `Agents` plugin's part of the config. */
  get plugin() {
    return this.config.value?.plugins.agents;
  }

  /** The agent that the next message goes to. */
  get agent() {
    const { agents, defaultAgent } = this.plugin;
    const { draft, turns } = this.thread;
    const asked = [draft.agent, draft.sends.at(-1)?.agent, turns.findLast((t) => t.agent)?.agent];
    return asked.find((agent) => agents.includes(agent)) ?? defaultAgent;
  }

  start(route) {
    this.list.query = { view: "summary" };
    this.threads = draftKeys().map((key) => this.#newThread(key));
    this.#show(route);
    this.refresh();
    const onUse = () => {
      const wasIdle = Date.now() - this.#usedAt > IN_USE_MS;
      this.#usedAt = Date.now();
      if (this.thread.running) claimStream();
      if (wasIdle) this.refresh();
    };
    for (const type of ["pointerdown", "keydown", "wheel", "focus"]) addEventListener(type, onUse);
    for (const type of ["focus", "online"]) addEventListener(type, () => this.refresh());
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
    onNews(() => document.hidden || this.refresh());
    setInterval(() => this.#poll(), 1000);
  }

  /** `route` is a thread's key, or "/" and a panel's name. */
  go(route) {
    this.#show(route);
    complain(null);
    this.#loadShown({ whole: true });
  }

  search(q) {
    this.list.query = { ...this.list.query, q };
    this.list.load();
    changed();
  }

  async refresh({ whole = true } = {}) {
    this.#askedAt = Date.now();
    const isConfigDue = whole || this.config.error || Date.now() - this.#checkedAt > POLL_MS;
    if (isConfigDue) await this.checkUser().catch(() => {});
    if (this.config.error || !this.plugin) return;
    this.#followUpSends();
    await Promise.all([this.list.load(), this.panels.inbox.load(), this.#loadShown({ whole })]);
  }

  /** The server's state has changed, or may have. */
  acted() {
    tellTabs();
    return this.refresh({ whole: false });
  }

  /** Never returns if the user has changed. */
  async checkUser() {
    this.#checkedAt = Date.now();
    await this.config.load();
    if (this.config.error) throw this.config.error;
  }

  /** Nothing of one user's may be shown to the next, or be sent in their name. */
  async #ofSameUser(config) {
    const now = config.plugins.agents?.user.id;
    if (now && !sessionStorage.getItem(USER)) sessionStorage.setItem(USER, now);
    if (!now || now === sessionStorage.getItem(USER)) return config;
    Object.assign(this.config, { value: null, error: null }); // the next page may be slow to come
    changed();
    addEventListener("pagehide", () => {
      forgetDrafts();
      sessionStorage.removeItem(USER);
    });
    location.replace(location.pathname + location.search);
    await new Promise(() => {}); // whatever was about to be done is not done
  }

  #show(route) {
    const name = route.slice(1);
    this.panel = route.startsWith("/") && Object.hasOwn(this.panels, name) ? name : null;
    const key = (!route.startsWith("/") && route) || NEW;
    const next = this.threads.find((thread) => thread.key === key) ?? this.#newThread(key);
    if (next !== this.thread) this.thread?.show(false);
    this.threads = [next, ...this.threads.filter((other) => other !== next && holdsMore(other))];
    this.thread = next;
    next.show(true);
  }

  #newThread(key) {
    return new Thread(key, () => this.refresh({ whole: false }));
  }

  #loadShown(options) {
    return this.panel ? this.panels[this.panel].load() : this.thread.refresh(options);
  }

  /** A message that is "sending" when the page starts was cut off by a reload. */
  #followUpSends() {
    for (const thread of this.threads) {
      for (const message of thread.draft.sends) {
        if (message.state === "sending" && !this.#hasResumed) deliver(thread, message);
        else confirm(thread, message);
      }
    }
    this.#hasResumed = true;
  }

  #poll() {
    const hasFailed = [this.config, this.list, this.thread].some(({ error }) => error?.mayPass);
    const isInUse = !document.hidden && Date.now() - this.#usedAt < IN_USE_MS;
    const isDue = Date.now() - this.#askedAt > (hasFailed ? RETRY_MS : POLL_MS);
    if (isInUse && isDue) this.refresh({ whole: false });
  }
}

function holdsMore({ draft, turns }) {
  return draft.sends.length || draft.files.length || turns.some((turn) => !turn.isKept);
}

export const app = new App();
