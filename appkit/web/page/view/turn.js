// A question and its answer.

import { app } from "../model/app.js";
import { parsed } from "../model/api.js";
import { edit, resend, send } from "../model/outbox.js";
import { ApprovalView } from "./approval.js";
import { button, CopyView, notice } from "./controls.js";
import { h, View } from "./dom.js";
import { FeedbackView } from "./feedback.js";
import { fileList } from "./files.js";
import { count, number } from "./format.js";
import { agentOf, drawSteps } from "./steps.js";
import { structured } from "./values.js";

const CUT_SHORT = {
  max_output_tokens: "The answer was cut off at the model's token limit.",
  content_filter: "A content filter stopped this answer.",
  max_steps: "The agent reached its step limit before it had an answer.",
  cancelled: "You stopped this answer.",
  interrupted: "This answer was interrupted before it was finished.",
};
const TRIMMED = {
  cut: "The conversation is too long for the model, which saw only part of it.",
  summarised: "The conversation is too long for the model, which saw a summary of its start.",
};

export class TurnView extends View {
  static isPure = true;

  /** Its props also have the turn's `version`, which is what makes it draw again. */
  draw({ turn, isLast }) {
    const { outcome } = turn;
    const isTyped = outcome?.output != null;
    const repeatsOutput = isTyped && parsed(turn.steps.at(-1)?.text ?? "") !== undefined;
    const answer = h(
      "div.answer",
      {},
      remarks(outcome ?? turn.remarks),
      drawSteps(repeatsOutput ? turn.steps.slice(0, -1) : turn.steps, turn),
      isTyped && h("div.typed", {}, structured(outcome.output)),
      sourceList(outcome?.sources),
      turn.waitingCalls.map(({ request, caller }) =>
        h(ApprovalView, {
          key: request.approval_id,
          request,
          agent: caller ? agentOf(caller) : turn.agent,
        }),
      ),
      turn.isRunning ? activity(turn) : [ending(turn, isLast), footer(turn)],
    );
    return h("article.turn", { tabindex: -1 }, question(turn.question), answer);
  }
}

/** A message that the server is not known to have. */
export function unsent(thread, message) {
  const { state, problem } = message;
  const again = (label) => button(label, () => resend(thread, message));
  const change = button("Edit", () => {
    edit(thread, message);
    document.getElementById("message").focus();
  });
  const status = {
    sending: h("div.activity", {}, problem ? `${problem} Still trying to send…` : "Sending…"),
    refused: notice("failure", `Not sent. ${problem}`, change, again("Send again")),
    held: notice(
      "warning",
      "Not sent, because it would stop an answer that began elsewhere.",
      change,
      again("Send anyway"),
    ),
    unconfirmed: notice(
      "warning",
      message.hasArrived
        ? `This has arrived, but its answer cannot be shown. ${problem}`
        : `This may or may not have arrived. ${problem} Send again cannot double it, but an edit is a new message.`,
      change,
      again("Send again"),
    ),
  }[state];
  const role = state === "sending" ? null : "alert";
  return h(
    "article.turn.unsent",
    { key: message.key },
    question(message.question),
    h("div", { role }, status),
  );
}

function question(asked) {
  if (!asked) return null;
  const { content, skill, files } = asked;
  const text =
    (content || skill) &&
    h("p.question.plain", { dir: "auto" }, skill && h("span.skill", {}, `/${skill} `), content);
  return h("div.asked", {}, fileList(files), text);
}

function remarks({ resumed, trimmed, unavailable = [], notices = [] }) {
  const texts = [
    resumed && "This answer was cut off, and the server took it up again.",
    TRIMMED[trimmed],
    ...unavailable.map(
      ({ server, reason }) => `The tools of ${server} were unavailable: ${reason}.`,
    ),
    ...notices,
  ];
  return [...new Set(texts)].map((text) => text && notice("aside", text));
}

function sourceList(sources = []) {
  const item = ({ number, title, url }) => {
    const host = URL.parse(url ?? "")?.host;
    const content = [
      h("b", {}, `${number}`),
      h("span", {}, title || url || "Untitled"),
      h("small", {}, host),
    ];
    const link = { href: url, target: "_blank", rel: "noopener noreferrer" };
    return h("li", {}, host ? h("a", link, content) : h("div", {}, content));
  };
  return sources.length > 0 && h("ul.sources", { "aria-label": "Sources" }, sources.map(item));
}

function activity({ isConnected, status, waitingCalls }) {
  if (!isConnected) return h("div.activity", {}, "Connection lost. Reconnecting…");
  const text = {
    "appkit.waiting": () => "Waiting for you to sign in again. Reload the page to go on.",
    "appkit.fallback": () => `${status.down} is down. Asking ${status.model}…`,
    "appkit.retrying": () =>
      `The model did not answer. Retry ${status.attempt} in ${Math.ceil(status.wait_ms / 1000)} s…`,
  }[status?.type]?.();
  return (
    (text || !waitingCalls.length) && h("div.activity", {}, text ?? h("span.unseen", {}, "Working"))
  );
}

function ending(turn, isLast) {
  const { status, reason, error, output, handedBack } = turn.outcome ?? {};
  const canRetry = isLast && turn.question;
  const retry = () =>
    app.thread.draft.isSending || send(app.thread, turn.question, turn.agent ?? app.agent);
  const again = canRetry && button("Try again", retry);
  if (status === "failed") return notice(isLast ? "failure" : "aside", error, again);
  if (status === "incomplete") {
    return notice("aside", CUT_SHORT[reason] ?? "This answer is incomplete.", again);
  }
  // Earlier turns with no outcome may be history that an API's caller brought along.
  if (!status) {
    return (isLast || turn.isLost) && notice("aside", "No end of this answer is on record.", again);
  }
  const isEmpty = !turn.text.trim() && output == null && !handedBack;
  return isEmpty && notice("aside", "The agent finished without an answer.", again);
}

function footer(turn) {
  const { usage: { inputTokens = 0, outputTokens = 0 } = {}, model } = turn.outcome ?? {};
  const tokens =
    inputTokens + outputTokens > 0 &&
    `${count(inputTokens, "token")} in, ${number(outputTokens)} out`;
  const copy = turn.text && h(CopyView, { label: "Copy answer", text: turn.text });
  const facts = h("span.facts", {}, [turn.agent, model, tokens].filter(Boolean).join(" · "));
  return [
    h("footer", {}, copy, turn.isKept && turn.outcome && h(FeedbackView, { turn }), facts),
    !turn.isKept && h("p.divider", {}, "Not saved. The next message starts without this one."),
  ];
}
