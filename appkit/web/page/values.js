// Shows a tool's arguments and results as they are: whole, and with nothing invisible in them.

import { parseExactly } from "./api.js";
import { h } from "./dom.js";

// Control and format characters, those that draw nothing, and every space but the ordinary one.
const INVISIBLE = /((?![\n\t ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])/u;
const SHORT_JSON_CHARS = 72;
const MAX_CELLS = 20_000; // only rows that share few of their columns come to more
const NUMBER = /^-?\d+(\.\d+)?(e[-+]?\d+)?$/i;

const isObject = (value) =>
  value !== null && typeof value === "object" && !Array.isArray(value) && !JSON.isRawJSON(value);

/** `text`, with each invisible character replaced by its code point. */
export function revealed(text) {
  const fragment = new DocumentFragment();
  text.split(INVISIBLE).forEach((part, i) => fragment.append(i % 2 ? codePoint(part) : part));
  return fragment;
}

function codePoint(character) {
  const hex = character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return h("span.code-point", { title: "An invisible character" }, `U+${hex}`);
}

/** Strings go without quotes, so that SQL reads well, unless they could pass for another type. */
export function fields(object) {
  const rows = Object.entries(object).flatMap(([name, value]) => [
    h("dt", {}, revealed(name)),
    typeof value === "string" && value.trim() && !isJson(value)
      ? h("dd", {}, revealed(value))
      : h("dd.json", {}, revealed(asJson(value))),
  ]);
  return rows.length ? h("dl.fields", {}, rows) : h("p.empty", {}, "None");
}

function asJson(value) {
  const indented = JSON.stringify(value, null, 2);
  return indented.length > SHORT_JSON_CHARS ? indented : indented.replace(/\n */g, " ");
}

const isJson = (text) => parsed(text) !== undefined;

/** The value that `text` holds, if it is JSON. */
export function parsed(text) {
  try {
    return parseExactly(text);
  } catch {
    return undefined;
  }
}

/** A statement with no columns, such as an UPDATE, must not be summed up as "0 rows". */
export function hasRows(value) {
  return Array.isArray(value?.data) && value.data.every(isObject) && value.columns?.length !== 0;
}

export function result(text) {
  const value = parsed(text);
  if (hasRows(value)) {
    const { data, columns, ...rest } = value;
    return [table(data, columns), Object.keys(rest).length > 0 && fields(rest)];
  }
  const shown = value === undefined ? text : asJson(value);
  return [shown ? h("pre.output", {}, shown) : h("p.empty", {}, "Empty")];
}

/** `declared` gives the order, because JavaScript moves a key such as "2024" to the front. */
function table(rows, declared) {
  if (!rows.length) return h("p.empty", {}, "No rows");
  const names = [declared].flat().flatMap((column) => column?.name ?? []).map(String);
  const columns = [...new Set([...names, ...rows.flatMap(Object.keys)])];
  if (rows.length * columns.length > MAX_CELLS) return h("pre.output", {}, asJson(rows));
  const cells = rows.map((row) => columns.map((column) => cellText(row, column)));
  const numeric = columns.map((_, i) => cells.every((row) => !row[i] || NUMBER.test(row[i])));
  const line = (tag, texts) =>
    h("tr", {}, texts.map((text, i) => cell(tag, text, numeric[i])));
  const body = h("tbody", {}, cells.map((texts) => line("td", texts)));
  return h("div.table", {}, h("table", {}, h("thead", {}, line("th", columns)), body));
}

function cellText(row, column) {
  const value = Object.hasOwn(row, column) ? row[column] : null;
  return value === null || typeof value === "string" ? value : JSON.stringify(value);
}

function cell(tag, text, numeric) {
  return h(numeric ? `${tag}.right` : tag, {}, text ?? h("span.empty", {}, "null"));
}
