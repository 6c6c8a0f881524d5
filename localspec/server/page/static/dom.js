// Makes elements. Strings become text nodes, never HTML.

export const byId = id => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function icon(name) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  svg.appendChild(document.createElementNS(svg.namespaceURI, "use")).setAttribute("href", `#icon-${name}`);
  return svg;
}

export function button(label, action, className = "") {
  return element("button", {type: "button", className, onclick: once(action)}, label);
}

export function iconButton(name, label, action) {
  const properties = {type: "button", className: "quiet", ariaLabel: label, title: label, onclick: once(action)};
  return element("button", properties, icon(name));
}

/** The second click of a double click would land on whatever took the place of the first one's button. */
export function once(action) {
  return event => {
    if (event.detail < 2 && event.currentTarget.ariaDisabled !== "true") action?.(event.currentTarget);
  };
}

/** Leaves equal text alone, so that it stays selected and is not announced again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Like `replaceChildren`, but those that stay keep their focus. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** On a touch screen there is no Shift+Enter, so there Enter starts a line. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", event => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari reports only the latter
    if (event.key !== "Enter" || event.shiftKey || isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export const count = number => Math.round(number).toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
