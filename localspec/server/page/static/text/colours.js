// Colours rendered Markdown by the source of each token.
// The rendered text is the model's text less its markup, so each character is looked for after the one before it.

import {extend} from "../data/conversation.js";
import {element} from "../dom.js";

// Markup with letters or digits of its own, which could be taken for the text that follows it.
const FENCE = /[^\p{L}\p{N}]*?(?:```|~~~).*\n/uy;
const ITEM_NUMBER = /[^\p{L}\p{N}]*?\d+[.)]/uy;
const TASK_BOX = /[^\p{L}\p{N}]*?\[[ xX]\]/uy;
const LINK_TARGET = /[*_~`]*\](?:\((?:[^()]|\([^()]*\))*\)|\[[^\]]*\])/y;
const ENTITY = /&#?\w+;/y;
const CLOSERS = /[*_~`]*/y;

/** `sources` has the source of each character of `text`, the Markdown that `block` was rendered from. */
export function colour(block, text, sources) {
  let cursor = 0;
  let isCode = false;

  function ahead(pattern) {
    pattern.lastIndex = cursor;
    return pattern.exec(text)?.[0] ?? "";
  }

  /** Where `shown[at]` is in the text, or -1. */
  function locate(shown, at) {
    const entity = text[cursor] === "&" ? ahead(ENTITY) : "";
    if (entity && !shown.startsWith(entity, at) && !isCode) {
      cursor += entity.length;
      return cursor - 1;
    }
    let found = cursor;
    if (text[found] !== shown[at]) {
      found = /\s/.test(shown[at]) ? cursor + ahead(CLOSERS).length : text.indexOf(shown[at], cursor);
    }
    if (text[found] !== shown[at]) return -1;
    cursor = found + 1;
    return found;
  }

  function colourText(node) {
    const shown = node.data;
    const runs = [];
    for (let at = 0; at < shown.length; at++) {
      extend(runs, sources[locate(shown, at)] ?? runs.at(-1)?.[0] ?? "target", shown[at]);
    }
    if (runs.some(([source]) => source !== "target")) node.replaceWith(spansOf(runs));
  }

  function visit(node) {
    if (node.nodeType === Node.TEXT_NODE) {
      if (isCode || node.data !== "\n") colourText(node); // a lone newline is the renderer's, between its tags
      return;
    }
    if (node.localName === "pre") cursor += ahead(FENCE).length;
    if (node.parentNode?.localName === "ol") cursor += ahead(ITEM_NUMBER).length;
    if (node.classList.contains("task")) cursor += ahead(TASK_BOX).length;
    if (node.localName === "code") isCode = true;
    for (const child of [...node.childNodes]) visit(child);
    if (node.localName === "code") isCode = false;
    if (node.localName === "a") cursor += ahead(LINK_TARGET).length;
  }

  visit(block);
}

export function spansOf(runs) {
  const spans = document.createDocumentFragment();
  for (const [source, text] of runs) spans.append(source === "target" ? text : element("span", {className: source}, text));
  return spans;
}
