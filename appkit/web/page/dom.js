// Builds elements. A string given as a child is always text, never HTML.

export const byId = (id) => document.getElementById(id);

/** `h("p.note", {title}, "text")`. Children that are false or absent are left out. */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  if (classes.length) element.classList.add(...classes);
  element.append(...children.flat().filter(Boolean));
  return element;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  use.setAttribute("href", `#i-${name}`);
  svg.append(use);
  svg.classList.add("icon");
  svg.ariaHidden = "true";
  return svg;
}

export function iconButton(name, label, onclick) {
  return h("button.icon-button", { ariaLabel: label, title: label, onclick }, icon(name));
}

export function copyButton(label, getText) {
  const button = iconButton("copy", label, async () => {
    await navigator.clipboard.writeText(getText());
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  button.hidden = !navigator.clipboard; // browsers offer it on HTTPS and localhost only
  return button;
}

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}
