// Shows a reply's text as it grows. Only its last blocks are rendered again.

import {element} from "../dom.js";
import {coloured, spansOf} from "./colours.js";
import {blocksOf, render} from "./markdown.js";
import {patch, tag} from "./tree.js";

const MAX_MARKDOWN_LENGTH = 500_000;
// More text can change the block before the last too: "2" is a paragraph until "2." joins the list above.
const OPEN_BLOCKS = 2;

export class TextView {
  node = element("div", {className: "text"});
  #trees = [];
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
    const trees = asSource || length > MAX_MARKDOWN_LENGTH ? this.#asSource(runs) : this.#asMarkdownIfPossible(runs);
    patch(this.node, this.#trees, trees);
    this.#trees = trees;
  }

  #unsettle() {
    this.#settledBlocks = 0;
    this.#settledLength = 0;
  }

  #asSource(runs) {
    this.#unsettle();
    return [tag("div", {class: "verbatim", dir: "auto"}, spansOf(runs))];
  }

  #asMarkdownIfPossible(runs) {
    try {
      return this.#asMarkdown(runs);
    } catch (error) {
      // Nesting thousands deep overflows the parser's stack.
      console.warn("A reply is shown as plain text:", error);
      return this.#asSource(runs);
    }
  }

  #asMarkdown(runs) {
    const {text, sources} = textFrom(runs, this.#settledLength);
    const blocks = blocksOf(text);
    const trees = this.#trees.slice(0, this.#settledBlocks);
    blocks.forEach(({token, start}, index) => {
      const end = blocks[index + 1]?.start;
      trees.push(tag("div", {dir: "auto"}, coloured(render(token), text.slice(start, end), sources.slice(start, end))));
    });
    const settled = blocks.length - OPEN_BLOCKS;
    if (settled > 0) {
      this.#settledBlocks += settled;
      this.#settledLength += blocks[settled].start;
    }
    return trees;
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
