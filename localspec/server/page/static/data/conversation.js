// A conversation is a tree of messages, since an edit or a regenerated reply keeps the version before it.
// docs/page.md gives the fields. Messages name each other by their index, and are never removed.

export const VERSION = 1;
const TITLE_LENGTH = 60;

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function newConversation() {
  return {version: VERSION, id: newId(), revision: 0, title: "", updated: 0, messages: [], last: null, first: null};
}

/** A reply's text, or its rerun's. `runs` and `thinking` are lists of [source, text]. */
export function newAnswer() {
  return {runs: [], thinking: [], status: "writing"};
}

export const textOf = runs => runs.map(([, text]) => text).join("");

export function extend(runs, source, text) {
  if (runs.at(-1)?.[0] === source) runs.at(-1)[1] += text;
  else runs.push([source, text]);
}

export function add(conversation, parent, fields) {
  const message = {...fields, parent};
  conversation.last = conversation.messages.push(message) - 1;
  conversation.updated = Date.now();
  conversation.title ||= titleOf(message);
  return message;
}

function titleOf({text, attachments}) {
  const letters = [...(text.trim() || attachments[0].name).slice(0, 10 * TITLE_LENGTH).replace(/\s+/g, " ")];
  return letters.slice(0, TITLE_LENGTH).join("") + (letters.length > TITLE_LENGTH ? "…" : "");
}

/** The indexes from the opening message down to `last`. */
export function pathTo({messages}, last) {
  const path = [];
  for (let index = last; index !== null; index = messages[index].parent) path.push(index);
  return path.reverse();
}

/** The part of that path that the model is given. */
export function givenPath(conversation, last, first) {
  const path = pathTo(conversation, last);
  return path.slice(Math.max(0, path.indexOf(first)));
}

/** From each parent to the versions of the message that follows it. */
export function childrenOf({messages}) {
  const children = new Map();
  messages.forEach(({parent}, index) => {
    if (!children.has(parent)) children.set(parent, []);
    children.get(parent).push(index);
  });
  return children;
}

export function showVersion(conversation, index) {
  const children = childrenOf(conversation);
  conversation.last = index;
  while (children.has(conversation.last)) conversation.last = children.get(conversation.last).at(-1);
}

/** With the text of any attached files before it. */
export function wordsOf(message) {
  if (message.role === "assistant") return textOf(message.runs);
  const files = message.attachments.filter(file => !file.image).map(file => `File: ${file.name}\n\n${file.text}`);
  return [...files, message.text].filter(Boolean).join("\n\n");
}

export const imagesOf = message => message.attachments?.filter(file => file.image) ?? [];

/** For the server. An empty reply is left out and its neighbours are joined, since some templates insist on turns. */
export function asTurns(conversation, path) {
  const turns = [];
  for (const message of path.map(index => conversation.messages[index])) {
    const words = wordsOf(message);
    if (message.role === "assistant" && !words) continue;
    if (turns.at(-1)?.role !== message.role) turns.push({role: message.role, texts: [], images: []});
    if (words) turns.at(-1).texts.push(words);
    turns.at(-1).images.push(...imagesOf(message).map(file => ({type: "image_url", image_url: {url: file.image}})));
  }
  return turns.map(({role, texts, images}) => {
    const text = texts.join("\n\n");
    return {role, content: images.length ? [...images, {type: "text", text}] : text};
  });
}
