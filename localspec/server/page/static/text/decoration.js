// What the page adds to a model's Markdown once it is sanitized.

import {element, iconButton} from "../dom.js";
import {tag, widget} from "./tree.js";

const SCROLLS = {tabindex: 0}; // by keyboard too

/** `node` is the sanitized element that `tree` describes. */
export function decorated(tree, node) {
  const {name, attributes, children} = tree;
  const {href} = attributes;
  if (href) return tag(name, {href, title: href, target: "_blank", rel: "noopener noreferrer"}, children);
  if (name === "pre") {
    const language = tag("span", {}, [attributes["data-language"]]);
    const bar = tag("div", {class: "row"}, [language, widget("copy", copyButton)]);
    return tag("div", {class: "code", dir: "ltr"}, [bar, tag(name, SCROLLS, children)]);
  }
  if (name === "table") return tag("div", {class: "table", ...SCROLLS}, [tree]);
  if (attributes.class?.startsWith("formula")) {
    const tex = node.textContent;
    return widget(`${attributes.class}: ${tex}`, () => formula(tex, attributes.class));
  }
  return tree;
}

function copyButton() {
  const made = iconButton("copy", "Copy code");
  made.classList.add("copy-code");
  return made;
}

function formula(tex, className) {
  const made = element("span", {className});
  const displayMode = made.classList.contains("display");
  try {
    temml.render(tex, made, {displayMode, throwOnError: true, trust: false, maxSize: [20, 200]});
  } catch {
    made.replaceChildren(element("code", {}, tex));
  }
  // \label and \ref make these, and an id could pass for one of the page's own.
  for (const node of made.querySelectorAll("[id], [href]")) {
    node.removeAttribute("id");
    node.removeAttribute("href");
  }
  return made;
}
