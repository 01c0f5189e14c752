// What can be on screen in place of a thread.

import { forgetMemory } from "../model/actions.js";
import { app } from "../model/app.js";
import { ApprovalView } from "./approval.js";
import { button, FoldView, iconButton, loadFailure, notice } from "./controls.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { moment } from "./format.js";
import { icon } from "./icons.js";
import { cardSummary, FATES, section } from "./steps.js";
import { UsageView } from "./usage.js";
import { asText, fields, ResultView } from "./values.js";

const DECISIONS = {
  approve: ["done", "Approved"],
  deny: FATES.denied,
  expired: FATES.expired,
  cancelled: FATES.cancelled,
};

export const PANELS = {
  inbox: { title: "Approvals", draw: inbox, isOffered: () => true },
  memories: { title: "Memories", draw: memories, isOffered: (plugin) => plugin.memories },
  usage: { title: "Usage", draw: (value) => h(UsageView, { value }), isOffered: () => true },
  audit: { title: "Audit", draw: audit, isOffered: (plugin) => plugin.user.admin },
};

export function panel(name) {
  const [{ title, draw }, remote] = [PANELS[name], app.panels[name]];
  const content = h(
    "div.column.panel",
    {},
    !app.config.error &&
      loadFailure("This could not be loaded.", remote.error, () => remote.load()),
    remote.value ? draw(remote.value) : !remote.error && h("div.activity.opening", {}, "Loading…"),
    remote.value?.hasMore && button("Show more", () => remote.showMore(), "quiet"),
  );
  return h(
    "div.scroller",
    { key: name, role: "region", "aria-label": title, tabindex: 0 },
    content,
  );
}

function nothing(name, text) {
  return h("div.nothing", {}, icon(name), h("p", {}, text));
}

function inbox({ items, incomplete }) {
  return [
    incomplete && notice("warning", `Some requests may be missing. ${incomplete}`),
    items.map((request) =>
      h(ApprovalView, { key: request.approval_id, request, agent: request.agent }),
    ),
    !items.length && !incomplete && nothing("inbox", "Nothing waits for your decision."),
  ];
}

function memories({ memories }) {
  const forget = async (memory) => {
    const question = {
      title: "Forget this?",
      text: memory.text,
      action: "Forget",
      isDangerous: true,
    };
    if (await ask(question)) forgetMemory(memory);
  };
  const item = (memory) => {
    const text = h(
      "div",
      {},
      h("p.plain", { dir: "auto" }, memory.text),
      h("p.footnote", {}, moment(memory.createdAt)),
    );
    return h(
      "li",
      { key: memory.id },
      text,
      iconButton("trash", `Forget: ${memory.text}`, () => forget(memory)),
    );
  };
  if (!memories.length) return nothing("memories", "Agents remember nothing about you yet.");
  return [
    h("p.lead", {}, "What agents remember about you from one thread to the next."),
    h("ul.memories", {}, memories.map(item)),
  ];
}

function audit({ items }) {
  if (!items.length) return nothing("audit", "No decision or write is on record.");
  return [
    h("p.lead", {}, "Every decision and every write, the newest first."),
    h("div.entries", {}, items.map(auditEntry)),
  ];
}

function auditEntry({ id, kind, at, tool, args, requestedArgs, output, ...facts }) {
  const isDecision = kind === "decision";
  const fate = (isDecision ? DECISIONS[facts.decision] : FATES[facts.disposition]) ?? ["done", ""];
  const who = [
    moment(at),
    `for ${facts.email || facts.userId}`,
    facts.decidedBy && `decided by ${facts.decidedBy}`,
  ];
  const summary = cardSummary(
    isDecision ? "shield" : "tool",
    tool,
    who.filter(Boolean).join(" · "),
    fate,
  );
  const body = () => [
    requestedArgs && section("Arguments asked for", fields(requestedArgs)),
    args && section("Arguments", fields(args)),
    output != null && section("Result", h(ResultView, { text: asText(output) })),
    section(
      "Record",
      fields(Object.fromEntries(Object.entries({ at, ...facts }).filter(([, value]) => value))),
    ),
  ];
  return h(FoldView, { key: id, kind: "tool", summary, body });
}
