// Colours rendered Markdown by the source of each token.
// The rendered text is the model's text less its markup, so each character is looked for after the one before it.

import {extend} from "../data/conversation.js";
import {decorated} from "./decoration.js";
import {tag} from "./tree.js";

// Markup with letters or digits of its own, which could be taken for the text that follows it.
const FENCE = /[^\p{L}\p{N}]*?(?:```|~~~).*\n/uy;
const ITEM_NUMBER = /[^\p{L}\p{N}]*?\d+[.)]/uy;
const TASK_BOX = /[^\p{L}\p{N}]*?\[[ xX]\]/uy;
const LINK_TARGET = /[*_~`]*\](?:\((?:[^()]|\([^()]*\))*\)|\[[^\]]*\])/y;
const ENTITY = /&#?\w+;/y;
const CLOSERS = /[*_~`]*/y;

/** Trees for the nodes that were rendered from `text`, whose characters have the `sources`. */
export function coloured(rendered, text, sources) {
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

  function runsOf(shown) {
    const runs = [];
    for (let at = 0; at < shown.length; at++) {
      extend(runs, sources[locate(shown, at)] ?? runs.at(-1)?.[0] ?? "target", shown[at]);
    }
    return runs;
  }

  function treesOf(node) {
    if (node.nodeType === Node.TEXT_NODE) {
      const isBetweenTags = !isCode && node.data === "\n"; // the renderer's own
      return isBetweenTags ? [node.data] : spansOf(runsOf(node.data));
    }
    const name = node.localName;
    const attributes = Object.fromEntries(node.getAttributeNames().map(key => [key, node.getAttribute(key)]));
    if (name === "pre") cursor += ahead(FENCE).length;
    if (node.parentNode.localName === "ol") cursor += ahead(ITEM_NUMBER).length;
    if (attributes.class?.startsWith("task")) cursor += ahead(TASK_BOX).length;
    if (name === "code") isCode = true;
    const children = treesIn(node);
    if (name === "code") isCode = false;
    if (name === "a") cursor += ahead(LINK_TARGET).length;
    return [decorated(tag(name, attributes, children), node)];
  }

  function treesIn(parent) {
    const trees = [];
    for (let node = parent.firstChild; node; node = node.nextSibling) trees.push(treesOf(node));
    return trees.flat();
  }

  return treesIn(rendered);
}

export function spansOf(runs) {
  return runs.map(([source, text]) => (source === "target" ? text : tag("span", {class: source}, [text])));
}
