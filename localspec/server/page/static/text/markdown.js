// From a model's Markdown to elements. HTML in it is only text, and an image is only a link.

import DOMPurify from "../vendor/dompurify/purify.es.mjs";
import hljs from "../vendor/highlight/highlight.min.js";
import {Marked} from "../vendor/marked/marked.esm.js";

const MAX_HIGHLIGHTED_LENGTH = 50_000;
const TAGS = "a blockquote br code del em h3 h4 h5 h6 hr li ol p pre span strong table tbody td th thead tr ul";
const ALLOWED = {
  ALLOWED_TAGS: TAGS.split(" "),
  ALLOWED_ATTR: ["align", "class", "data-language", "href", "start"],
  ADD_URI_SAFE_ATTR: ["align", "data-language", "start"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};
const DISPLAY_FORMULA = /^(?:\$\$([^]{1,4000}?)\$\$|\\\[([^]{1,4000}?)\\\])/;
// Between dollar signs only as Pandoc takes them, so that prices stay prices.
const INLINE_FORMULA = /^(?:\\\((.{1,1000}?)\\\)|\$(?!\s)([^$\n`]{1,1000})(?<![\s\\])\$(?!\w))/;

const escaped = text => text.replace(/[&<>"]/g, character => `&#${character.charCodeAt(0)};`);

function formulaToken(match, display) {
  return match ? {type: "formula", raw: match[0], tex: match[1] ?? match[2], display} : undefined;
}

const marked = new Marked({
  breaks: true,
  tokenizer: {html() {}, tag() {}},
  renderer: {
    code({text, lang}) {
      const language = lang?.split(/\s/)[0].slice(0, 40) ?? "";
      const isHighlighted = hljs.getLanguage(language) && text.length <= MAX_HIGHLIGHTED_LENGTH;
      const html = isHighlighted ? hljs.highlight(text, {language}).value : escaped(text);
      return `<pre data-language="${escaped(language)}"><code>${html}</code></pre>`;
    },
    heading({tokens, depth}) {
      const level = Math.min(depth + 2, 6); // below the page's own
      return `<h${level}>${this.parser.parseInline(tokens)}</h${level}>`;
    },
    image: ({href, text}) => `<a href="${escaped(href)}">${escaped(text || href)}</a>`,
    checkbox: ({checked}) => `<span class="task${checked ? " done" : ""}"></span>`,
  },
  extensions: [
    {
      name: "formula",
      level: "inline",
      start: text => text.match(/\$|\\[([]/)?.index,
      tokenizer: text => formulaToken(DISPLAY_FORMULA.exec(text), true) ?? formulaToken(INLINE_FORMULA.exec(text)),
      renderer: ({tex, display}) => `<span class="formula${display ? " display" : ""}">${escaped(tex)}</span>`,
    },
    {
      // Or a line in it that starts with "- " or is only "=" would be taken for Markdown.
      name: "formulaBlock",
      level: "block",
      tokenizer: text => formulaToken(DISPLAY_FORMULA.exec(text), true),
    },
  ],
});

/** The top-level blocks, each with where it starts in the text. */
export function blocksOf(text) {
  const blocks = [];
  let start = 0;
  for (const token of marked.lexer(text)) {
    start = Math.max(start, text.indexOf(token.raw, start)); // a link that is defined twice leaves a gap
    if (token.type !== "space" && token.type !== "def") blocks.push({token, start});
    start += token.raw.length;
  }
  return blocks;
}

export function render(token) {
  return DOMPurify.sanitize(marked.parser([token]), ALLOWED);
}
