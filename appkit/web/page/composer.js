// The message box, with its agent picker and its buttons.

import { byId, h } from "./dom.js";
import { offerSkills, skillsHandle } from "./skills.js";

const LAST_AGENT = "appkit.agent"; // a reload in mid-answer must not change who is asked next

const input = byId("message");
const picker = byId("agent");
const sendButton = byId("send");
const stopButton = byId("stop");
const touch = matchMedia("(pointer: coarse)");

export class Composer {
  #offered = null;
  #skills = {};
  #state = { ready: false, running: false };

  /** `send` resolves to whether the server took the message. */
  constructor({ send, stop }) {
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (!sendButton.disabled) this.#submit(send);
    };
    stopButton.onclick = () => {
      stop();
      this.focus();
    };
    picker.onchange = () => this.choose(picker.value);
    input.oninput = () => this.#refresh();
    input.onkeydown = (event) => {
      if (event.isComposing) return;
      if (skillsHandle(event)) {
        event.preventDefault();
      } else if (event.key === "Enter" && !event.shiftKey && !touch.matches) {
        event.preventDefault();
        input.form.requestSubmit();
      }
    };
  }

  get agent() {
    return picker.value;
  }

  offer({ agents, defaultAgent, skills }) {
    const offered = JSON.stringify([agents, skills]);
    if (offered === this.#offered) return; // new buttons would swallow a click that is under way
    this.#offered = offered;
    this.#skills = skills;
    picker.replaceChildren(...agents.map((id) => h("option", { value: id }, id)));
    picker.value = defaultAgent ?? agents[0];
    this.choose(sessionStorage.getItem(LAST_AGENT));
  }

  /** An agent that the app no longer has changes nothing. */
  choose(agent) {
    if ([...picker.options].some(({ value }) => value === agent)) picker.value = agent;
    sessionStorage.setItem(LAST_AGENT, picker.value);
    this.#showAgent();
  }

  show({ ready, running }) {
    this.#state = { ready, running };
    this.#refresh();
  }

  focus() {
    if (!touch.matches) input.focus(); // on a phone, the keyboard would cover the answer
  }

  async #submit(send) {
    const message = input.value;
    input.value = "";
    this.focus();
    if (!(await send(message))) input.value = [message, input.value].filter(Boolean).join("\n");
    this.#refresh();
  }

  #showAgent() {
    const skills = Object.hasOwn(this.#skills, this.agent) ? this.#skills[this.agent] : [];
    input.placeholder = `Message ${this.agent}${skills.length ? ", or type / for skills" : ""}`;
    offerSkills(skills);
    this.#refresh();
  }

  #refresh() {
    const { ready, running } = this.#state;
    const empty = !input.value.trim();
    sendButton.disabled = empty || !ready;
    sendButton.hidden = running && empty;
    stopButton.hidden = !running;
    input.style.height = "auto";
    input.style.height = `${input.scrollHeight}px`;
  }
}
