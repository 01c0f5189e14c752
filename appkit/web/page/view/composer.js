// The message box, with its files, its agent picker, its skills and its buttons.

import { stop } from "../model/actions.js";
import { app } from "../model/app.js";
import { send } from "../model/outbox.js";
import { iconButton } from "./controls.js";
import { flush, h, View } from "./dom.js";
import { ImageView, isImage } from "./files.js";
import { fileSize } from "./format.js";
import { icon } from "./icons.js";

const STOP_AFTER_MS = 700; // Stop takes the place of Send, and must not get its second click
const touch = matchMedia("(pointer: coarse)");

/** On a phone, the keyboard would cover the answer. */
export function focusMessage() {
  if (!touch.matches) document.getElementById("message")?.focus();
}

export const skillsOf = (agent) =>
  Object.hasOwn(app.plugin.skills, agent) ? app.plugin.skills[agent] : [];

export function chooseSkill({ name }) {
  const { draft } = app.thread;
  draft.set({ text: `/${name} ${draft.text.replace(/^\/\S*\s*/, "")}` });
  flush();
  document.getElementById("message").focus();
}

export class ComposerView extends View {
  selected = 0; // in the list of skills, or null while that is dismissed
  hasJustSent = false;
  #measured = null;

  /** The skills that a lone "/word" may mean. */
  get #matches() {
    const typed = this.props.thread.draft.text.match(/^\/(\S*)$/)?.[1].toLowerCase();
    if (typed === undefined || this.selected === null) return [];
    return skillsOf(app.agent).filter(({ name }) => name.toLowerCase().includes(typed));
  }

  draw({ thread }) {
    const { draft, running } = thread;
    const [agent, matches] = [app.agent, this.#matches];
    const onsubmit = (event) => {
      event.preventDefault();
      this.#send();
    };
    const input = h("textarea", {
      id: "message",
      rows: 1,
      dir: "auto",
      placeholder: `Message ${agent}${skillsOf(agent).length && !touch.matches ? ", or type / for skills" : ""}`,
      "aria-label": "Message",
      "aria-autocomplete": "list",
      "aria-controls": matches.length ? "skills" : null,
      "aria-activedescendant": matches.length ? `skill-${this.selected}` : null,
      value: draft.text,
      oninput: ({ target }) => {
        this.selected = 0;
        this.props.thread.draft.set({ text: target.value });
      },
      onblur: () => this.set({ selected: null }),
      onkeydown: (event) => event.isComposing || this.#onKey(event),
      onpaste: (event) => this.#onPaste(event),
    });
    const hint = this.#hint(thread, agent, matches);
    return h(
      "form.composer",
      { onsubmit },
      matches.length > 0 && this.#skillList(matches),
      draft.files.length > 0 &&
        h(
          "ul.uploads",
          { "aria-label": "Attached files" },
          draft.files.map((file) => upload(draft, file)),
        ),
      input,
      hint && h("p.hint", {}, hint),
      h(
        "div.controls",
        {},
        attachButton(draft),
        picker(draft, agent),
        running && this.#stopButton(running),
        this.#sendButton(thread),
      ),
    );
  }

  paint() {
    super.paint();
    const input = this.querySelector("textarea");
    if (CSS.supports("field-sizing: content") || input.value === this.#measured) return;
    input.style.height = "auto";
    if (input.value && input.isConnected) input.style.height = `${input.scrollHeight}px`;
    this.#measured = input.isConnected ? input.value : null;
  }

  #hint({ draft, running }, agent, matches) {
    const name = draft.text.match(/^\/([A-Za-z0-9][\w.:-]*)(\s|$)/)?.[1];
    const isKnown = skillsOf(agent).some(
      (skill) => skill.name.split(":").at(-1) === name?.split(":").at(-1),
    );
    if (name && !isKnown && !matches.length) {
      return `${agent} has no skill /${name}, so this goes as plain text.`;
    }
    if (draft.files.some(({ problem }) => problem)) return "To send, remove the file that failed.";
    if (running?.isKept && !draft.isEmpty) return "Sending now stops the answer that is under way.";
    return (
      app.plugin.details[agent].ephemeral && `${agent} keeps nothing: each message stands alone.`
    );
  }

  #skillList(matches) {
    const option = (skill, i) => {
      const state = { id: `skill-${i}`, role: "option", "aria-selected": i === this.selected };
      const content = [h("strong", {}, `/${skill.name}`), h("span", {}, skill.description)];
      return h("li", { ...state, onclick: () => chooseSkill(skill) }, content);
    };
    const keepFocus = (event) => event.preventDefault();
    return h(
      "ul",
      { id: "skills", role: "listbox", "aria-label": "Skills", onmousedown: keepFocus },
      matches.map(option),
    );
  }

  #sendButton({ draft, running, isLoaded }) {
    const props = {
      "aria-label": "Send",
      title: "Send",
      "aria-disabled": !(draft.isReady && isLoaded),
    };
    return !(running && draft.isEmpty) && h("button.round.send", props, icon("up"));
  }

  #stopButton(turn) {
    const onclick = ({ detail }) => {
      if (this.hasJustSent || detail > 1) return;
      stop(turn);
      focusMessage();
    };
    const props = {
      type: "button",
      "aria-label": "Stop",
      title: "Stop",
      "aria-disabled": this.hasJustSent,
    };
    return h("button.round.stop", { ...props, onclick }, icon("stop"));
  }

  #onKey(event) {
    const { key, shiftKey } = event;
    const matches = shiftKey ? [] : this.#matches;
    const step = { ArrowDown: 1, ArrowUp: matches.length - 1 }[key];
    if (matches.length && step !== undefined) {
      this.set({ selected: (this.selected + step) % matches.length });
      flush();
      this.querySelector("[aria-selected=true]").scrollIntoView({ block: "nearest" });
    } else if (matches.length && (key === "Enter" || key === "Tab")) {
      chooseSkill(matches[this.selected]);
    } else if (matches.length && key === "Escape") this.set({ selected: null });
    else if (key === "Enter" && !shiftKey && !touch.matches) this.#send();
    else return;
    event.preventDefault();
  }

  /** Cells copied from a spreadsheet come as text and as a picture. The text is what is meant. */
  #onPaste(event) {
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    this.props.thread.draft.attach(files);
  }

  #send() {
    const { thread } = this.props;
    const { draft } = thread;
    if (!draft.isReady || !thread.isLoaded) return;
    const [question, agent] = [{ content: draft.text, files: draft.files }, app.agent];
    // With no pick, the agent of an older message that was not sent would be next.
    draft.set({ text: "", files: [], agent: draft.sends.length ? agent : null });
    send(thread, question, agent);
    this.set({ hasJustSent: true });
    setTimeout(() => this.set({ hasJustSent: false }), STOP_AFTER_MS);
    flush(); // before another key can land on the old text
    focusMessage();
  }
}

function attachButton(draft) {
  const onchange = ({ target }) => {
    draft.attach(target.files);
    target.value = "";
  };
  const choose = ({ currentTarget }) => currentTarget.nextElementSibling.click();
  return [
    iconButton("clip", "Attach files", choose),
    h("input", { type: "file", multiple: true, hidden: true, onchange }),
  ];
}

function picker(draft, agent) {
  const options = app.plugin.agents.map((id) => h("option", { key: id, value: id }, id));
  const onchange = ({ target }) => draft.set({ agent: target.value });
  const select = h("select", { "aria-label": "Agent", value: agent, onchange }, options);
  return h("div.picker", {}, icon("agent"), select, icon("chevron"));
}

function upload(draft, file) {
  const { id, name, size, progress, problem } = file;
  const remove = () => {
    draft.detach(file);
    focusMessage();
  };
  return h(
    "li.file",
    { "data-failed": !!problem },
    id && isImage(file)
      ? h(ImageView, { key: id, file, isPreview: true })
      : icon(problem ? "alert" : "file"),
    h("span.name", {}, name),
    problem && h("small", { role: "alert" }, problem),
    id && h("small", {}, fileSize(size)),
    !id && !problem && h("progress", { value: progress, "aria-label": `Uploading ${name}` }),
    iconButton("cross", `Remove ${name}`, remove),
  );
}
