// Ties the page together. The address's fragment names the thread on screen.

import { request } from "./api.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId } from "./dom.js";
import { clearProblem, showProblem } from "./notices.js";
import { ThreadList } from "./threads.js";

let appName = "Agents";
let conversation = null;

const composer = new Composer({ send, stop: () => conversation.stop() });
const threads = new ThreadList({
  onChange: showState,
  onDelete: (id) => id === conversation.threadId && newChat(),
});

async function start() {
  try {
    const config = await request("GET", "config");
    byId("app-name").textContent = appName = config.appName || appName;
    composer.offer(config.plugins.agents);
    if (!config.plugins.agents.agents.length) throw new Error("The app has no agents.");
  } catch (error) {
    const hint = error.status === 404 ? "Add Agents() to the app's plugins." : error.message;
    return showProblem(`The chat cannot start. ${hint}`);
  }
  window.onhashchange = openThread;
  window.onfocus = refreshAgents;
  byId("new-chat").onclick = newChat;
  byId("threads").onclick = ({ target }) => target.matches("a") && byId("sidebar").hidePopover();
  await Promise.all([openThread(), threads.refresh()]);
}

/** Whoever comes back from their editor may have added an agent or a skill. */
async function refreshAgents() {
  const config = await request("GET", "config").catch(() => null); // the next message will say why
  if (config?.plugins.agents.agents.length) composer.offer(config.plugins.agents);
}

async function openThread() {
  conversation?.leave();
  clearProblem();
  const threadId = location.hash.slice(1) || null;
  const opened = (conversation = new Conversation(threadId, { onChange: showState, retry: send }));
  showState();
  composer.focus();
  if (threadId) await opened.load();
  if (opened === conversation) composer.choose(opened.agent);
}

function newChat() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  byId("sidebar").hidePopover();
  openThread();
}

async function send(message) {
  if (!conversation.ready) return false;
  clearProblem();
  try {
    await conversation.send(message, composer.agent);
  } catch (error) {
    showProblem(`Your message was not sent. ${error.message}`);
    return false;
  }
  threads.refresh();
  return true;
}

function showState() {
  const { threadId, ready } = conversation;
  const title = threads.titleOf(threadId) ?? conversation.title;
  byId("title").textContent = title ?? (threadId ? "" : "New chat");
  document.title = title ? `${title} · ${appName}` : appName;
  document.body.classList.toggle("fresh", ready && !byId("turns").hasChildNodes() && !threadId);
  const address = location.pathname + location.search + (threadId ? `#${threadId}` : "");
  history.replaceState(null, "", address);
  threads.select(threadId);
  composer.show(conversation);
}

start();
