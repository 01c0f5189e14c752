// What an agent did, in order: its reasoning, its text and its tool calls.

import { parsed } from "../model/api.js";
import { FoldView, notice } from "./controls.js";
import { h } from "./dom.js";
import { fileList, isImage } from "./files.js";
import { count, moment } from "./format.js";
import { icon } from "./icons.js";
import { MarkdownView } from "./markdown.js";
import { asText, fields, ResultView, revealed, rowsIn } from "./values.js";

const SUB_AGENT = "agent-";
const PREVIEW_CHARS = 160;
const MAX_ROWS_BY_A_CHART = 20;

/** By disposition, a tone and a label. */
export const FATES = {
  ok: ["done", "Done"],
  error: ["failed", "Failed"],
  denied: ["skipped", "Denied"],
  expired: ["skipped", "Not approved in time"],
  cancelled: ["skipped", "Cancelled"],
  not_run: ["skipped", "Not run"],
  unknown: ["waiting", "Outcome unknown"],
};

const tables = new WeakMap(); // by result, which can be long to parse

export function drawSteps(steps, turn) {
  return steps.map((step) => {
    if (step.kind === "call") return [callCard(step, turn), !step.caller && whatMustShow(step)];
    if (step.kind === "text") {
      return h(MarkdownView, { text: step.text, sources: turn.outcome?.sources });
    }
    const body = () => h("p.plain", { dir: "auto" }, step.text);
    return h(FoldView, { key: "reasoning", kind: "reasoning", summary: "Reasoning", body });
  });
}

export const agentOf = (call) =>
  call.agent ?? (call.name.startsWith(SUB_AGENT) && call.name.slice(SUB_AGENT.length));

export function section(title, ...content) {
  return h("div.section", { key: title }, h("div.label", {}, title), content);
}

export function cardSummary(iconName, name, preview, [tone, label]) {
  return [
    icon(iconName),
    h("span.name", {}, revealed(name)),
    h("span.preview", {}, revealed(preview.slice(0, PREVIEW_CHARS).toWellFormed())),
    h("span.state", { "data-tone": tone }, label),
  ];
}

export const previewOf = (args) => Object.values(args).map(asText).join(", ");

function callCard(call, turn) {
  const table = tableIn(call.result);
  const agent = agentOf(call);
  const fate = table
    ? ["done", `${count(table.rows, "row")}${table.isCut ? " shown" : ""}`]
    : fateOf(call, turn);
  const iconName = agent ? "agent" : table ? "table" : "tool";
  const summary = cardSummary(
    iconName,
    agent || call.name,
    previewOf(call.approval?.args ?? call.args),
    fate,
  );
  return h(FoldView, { key: call.id, kind: "tool", summary, body: () => callBody(call, turn) });
}

function callBody(call, turn) {
  const { args, approval, steps, result } = call;
  const isRepeated = result?.disposition === "ok" && steps.at(-1)?.kind === "text"; // by a sub-agent
  return [
    section(approval?.args ? "Arguments asked for" : "Arguments", fields(args)),
    approval?.args && section("Arguments approved", fields(approval.args)),
    steps.length > 0 && h("div.steps", {}, drawSteps(steps, turn)),
    result &&
      !isRepeated &&
      section("Result", h(ResultView, { text: result.output, csv: csvOf(result) })),
  ];
}

function fateOf({ result, request, approval }, turn) {
  // A result from before dispositions were stored is left to speak for itself.
  if (result) return FATES[result.disposition] ?? ["done", ""];
  if (!turn.isRunning) return FATES.unknown;
  if (request) return ["waiting", "Needs approval"];
  if (!turn.isConnected || turn.position < 0) return ["skipped", "No result yet"];
  const waits = (turn.waitingCalls.length && !approval) || turn.status?.type === "appkit.waiting";
  return waits ? ["skipped", "No result yet"] : ["running", "In progress"];
}

/** What no folded card may hide, of this call and of those below it. */
function whatMustShow(call) {
  const { id, name, steps, result, approval } = call;
  const below = steps.filter(({ kind }) => kind === "call");
  const isUnknown = result?.disposition === "unknown" && !below.length;
  const parts = [
    approval?.decidedBy &&
      h("p.verdict", {}, icon("shield"), h("span", {}, verdict(name, approval))),
    isUnknown &&
      notice("warning", [
        revealed(name),
        " may or may not have taken effect. Check before you ask again.",
      ]),
    fileList(filesOf(result)),
    chartedTable(result),
  ];
  return [below.map(whatMustShow), parts.some(Boolean) && h("div.effects", { key: id }, parts)];
}

function verdict(name, { decision, decidedBy, decidedAt, reason, args }) {
  const what = decision === "deny" ? "denied" : args ? "changed and approved" : "approved";
  return [
    revealed(name),
    ` ${what} by ${decidedBy} · ${moment(decidedAt)}`,
    reason && ` · “${reason}”`,
  ];
}

/** {rows, isCut}, if the result is a table. */
function tableIn(result) {
  if (result?.disposition !== "ok") return null;
  if (!tables.has(result)) {
    const value = plainlyParsed(result.output);
    tables.set(result, rowsIn(value) && { rows: rowsIn(value).length, isCut: !!value.note });
  }
  return tables.get(result);
}

/** A short table that came with a picture of it is part of the answer, as the picture is. */
function chartedTable(result) {
  const table = result?.files?.some(isImage) && tableIn(result);
  if (!table || table.isCut || table.rows > MAX_ROWS_BY_A_CHART) return null;
  const value = parsed(result.output);
  const { columns, data } = value; // any other field is for the model
  const text = Array.isArray(value) ? result.output : JSON.stringify({ columns, data });
  return h(ResultView, { text, csv: csvOf(result) });
}

/** A whole table has its CSV in its card. One that was cut offers it outside too. */
function filesOf(result) {
  const inCard = tableIn(result)?.isCut === false && csvOf(result);
  return result?.files?.filter((file) => file !== inCard);
}

/** Much faster than `parsed`, where the digits do not matter. */
function plainlyParsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function csvOf({ files = [] }) {
  const found = files.filter(({ mediaType }) => mediaType === "text/csv");
  return found.length === 1 ? found[0] : undefined;
}
