// Shows a reply's text as it grows. Only its last blocks are rendered again, and only nodes that differ are touched.

import {element} from "../dom.js";
import {colour, spansOf} from "./colours.js";
import {blocksOf, decorate, render} from "./markdown.js";

const MAX_MARKDOWN_LENGTH = 500_000;
// More text can change the block before the last too: "2" is a paragraph until "2." joins the list above.
const OPEN_BLOCKS = 2;

export class TextView {
  node = element("div", {className: "text"});
  #settledBlocks = 0;
  #settledLength = 0;
  #shown = "";

  show(runs, {isGrowing, asSource}) {
    const length = runs.reduce((sum, [, text]) => sum + text.length, 0);
    const state = `${length} ${isGrowing} ${asSource}`;
    if (state === this.#shown) return;
    this.#shown = state;
    // At the end it is all rendered once more, for links that are defined after their use.
    if (!isGrowing || length < this.#settledLength) this.#unsettle();
    if (asSource || length > MAX_MARKDOWN_LENGTH) return this.#showSource(runs);
    try {
      this.#showMarkdown(runs);
    } catch (error) {
      // Nesting thousands deep overflows the parser's stack.
      console.warn("A reply is shown as plain text:", error);
      this.#showSource(runs);
    }
  }

  #unsettle() {
    this.#settledBlocks = 0;
    this.#settledLength = 0;
  }

  #showSource(runs) {
    this.#unsettle();
    patchChildren(this.node, [element("div", {className: "verbatim", dir: "auto"}, spansOf(runs))]);
  }

  #showMarkdown(runs) {
    const {text, sources} = textFrom(runs, this.#settledLength);
    const blocks = blocksOf(text);
    const rendered = blocks.map(({token, start}, index) => {
      const end = blocks[index + 1]?.start;
      const block = render(token);
      colour(block, text.slice(start, end), sources.slice(start, end));
      decorate(block);
      return block;
    });
    patchChildren(this.node, rendered, this.#settledBlocks);
    const settled = blocks.length - OPEN_BLOCKS;
    if (settled > 0) {
      this.#settledBlocks += settled;
      this.#settledLength += blocks[settled].start;
    }
  }
}

/** The text after `start`, and the source of each of its characters. */
function textFrom(runs, start) {
  let text = "";
  const sources = [];
  let skipped = start;
  for (const [source, run] of runs) {
    const piece = run.replaceAll("\r", ""); // the parser drops them, which would shift every place after one
    text += piece.slice(skipped);
    skipped = Math.max(0, skipped - piece.length);
    while (sources.length < text.length) sources.push(source);
  }
  return {text, sources};
}

/** Keeps what is equal, so that a selection, a click or a scrolled block survives the next token. */
function patchChildren(parent, fresh, start = 0) {
  let old = parent.childNodes[start];
  for (const node of fresh) {
    const next = old?.nextSibling;
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) patch(old, node);
    old = next;
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE && fresh.nodeType === Node.TEXT_NODE && fresh.data.startsWith(old.data)) {
    old.appendData(fresh.data.slice(old.length));
  } else if (old.cloneNode().isEqualNode(fresh.cloneNode())) {
    patchChildren(old, [...fresh.childNodes]);
  } else {
    old.replaceWith(fresh);
  }
}
