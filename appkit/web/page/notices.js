// Tells the user what happened.

import { byId, h, icon } from "./dom.js";

const problem = byId("problem");
problem.querySelector("button").onclick = clearProblem;

/** Shows, above the message box, why something that the user asked for did not happen. */
export function showProblem(text) {
  problem.hidden = false;
  problem.querySelector("span").textContent = text;
}

export function clearProblem() {
  problem.hidden = true;
}

/** For screen readers, which would drown in streamed text. */
export function announce(text) {
  byId("announcer").replaceChildren(h("p", {}, text));
}

export function notice(kind, text, action) {
  return h(`div.notice.${kind}`, {}, icon("alert"), h("span", {}, text), action);
}
