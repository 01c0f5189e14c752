// Asks the user one question at a time.

import { byId, h } from "./dom.js";

const dialog = byId("dialog");

/** Resolves to whether the user agreed. `field` is an input for them to fill in. */
export function ask({ title, text, field, action, danger = false }) {
  const cancel = h("button.button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const agree = h(`button.button.${danger ? "danger" : "primary"}`, { value: "yes" }, action);
  dialog.replaceChildren(
    h(
      "form",
      { method: "dialog" },
      h("h2", { id: "dialog-title" }, title),
      text && h("p", {}, text),
      field,
      h("div.actions", {}, cancel, agree),
    ),
  );
  dialog.returnValue = "";
  dialog.showModal();
  field?.select();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
  });
}
