// The list that opens when a message starts with "/". The server reads the "/name" itself.

import { byId, h } from "./dom.js";

const MAX_SUGGESTIONS = 4;

const input = byId("message");
const list = byId("skills");
let skills = [];
let matches = [];
let current = 0;

export function offerSkills(offered) {
  skills = offered;
  const suggest = (skill) => h("button", { onclick: () => choose(skill) }, describe(skill));
  byId("suggestions").replaceChildren(...skills.slice(0, MAX_SUGGESTIONS).map(suggest));
  show([]);
}

/** Whether the list took the key. */
export function skillsHandle({ key, shiftKey }) {
  if (!matches.length || shiftKey) return false;
  if (key === "ArrowDown") show(matches, (current + 1) % matches.length);
  else if (key === "ArrowUp") show(matches, (current || matches.length) - 1);
  else if (key === "Enter" || key === "Tab") choose(matches[current]);
  else if (key === "Escape") show([]);
  else return false;
  return true;
}

function show(found, selected = 0) {
  [matches, current] = [found, selected];
  list.hidden = !matches.length;
  list.replaceChildren(...matches.map(option));
  input.ariaActiveDescendantElement = list.children[current] ?? null;
  list.children[current]?.scrollIntoView({ block: "nearest" });
}

function option(skill, index) {
  const state = { role: "option", ariaSelected: String(index === current) };
  return h("li", { ...state, onclick: () => choose(skill) }, describe(skill));
}

function describe({ name, description }) {
  return [h("strong", {}, `/${name}`), h("span", {}, description)];
}

function choose({ name }) {
  input.value = `/${name} ${input.value.replace(/^\/\S*\s*/, "")}`;
  input.focus();
  input.dispatchEvent(new Event("input"));
}

input.addEventListener("input", () => {
  const typed = input.value.match(/^\/(\S*)$/)?.[1].toLowerCase();
  show(typed === undefined ? [] : skills.filter(({ name }) => name.toLowerCase().includes(typed)));
});
input.addEventListener("blur", () => show([]));
list.onmousedown = (event) => event.preventDefault(); // the message box keeps the focus
