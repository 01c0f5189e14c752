// Calls the server's routes, with the API key where the app asks for one.

import { ask } from "./dialog.js";
import { h } from "./dom.js";

const KEY = "appkit.apiKey";

let clockOffset = 0;
let keyPrompt = null; // shared by all the requests that are waiting for a key

/** `status` is 0 if no answer came. */
export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** The time by the server's clock, to within a second. The browser's may be far off. */
export const serverNow = () => Date.now() + clockOffset;

/** Like `JSON.parse`, but a number that JavaScript would change keeps its digits. */
export function parseExactly(text) {
  return JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && String(value) !== source ? JSON.rawJSON(source) : value,
  );
}

export async function request(method, path, body) {
  return parseExactly(await (await open(method, path, body)).text());
}

export async function open(method, path, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const response = await send(method, path, body, signal, key);
    if (response.ok) return response;
    const error = await refusal(response);
    // A proxy that has not named its user gives 401 too, and no key would help there.
    const wantsKey = error.status === 401 && error.message.includes("API key");
    if (!wantsKey || !(await replaceKey(key))) throw error;
  }
}

async function send(method, path, body, signal, key) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const json = JSON.stringify(body, (_, v) => (typeof v === "string" ? v.toWellFormed() : v));
  try {
    const options = { method, headers, body: json, signal, cache: "no-store" };
    const response = await fetch(`api/agents/${path}`, options);
    clockOffset = Date.parse(response.headers.get("Date")) + 500 - Date.now() || 0;
    return response;
  } catch {
    throw new ApiError("The server cannot be reached.");
  }
}

async function refusal(response) {
  const { error, details } = await response.json().catch(() => ({}));
  const message = details ? Object.values(details).flat().join(" ") : error;
  return new ApiError(message ?? `The server answered with ${response.status}.`, response.status);
}

async function replaceKey(refused) {
  if (sessionStorage.getItem(KEY) !== refused) return true;
  keyPrompt ??= askForKey(refused).finally(() => (keyPrompt = null));
  return keyPrompt;
}

async function askForKey(refused) {
  const field = h("input", {
    type: "password",
    ariaLabel: "API key",
    required: true,
    pattern: "[ -~]+",
  });
  const text = refused
    ? "That key was not accepted. Check it and try again."
    : "This app needs its API key. It is kept until you close this tab.";
  const given = await ask({ title: "Enter the API key", text, field, action: "Continue" });
  if (given) sessionStorage.setItem(KEY, field.value.trim());
  return given;
}
