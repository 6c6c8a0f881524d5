// Conversations as files: JSON that can be imported again, and Markdown to read.

import {readText} from "./attachments.js";
import {imagesOf, newId, pathTo, wordsOf} from "./conversation.js";
import * as store from "./store.js";
import {faultOf} from "./validation.js";

const FORMAT = "localspec-page";
const VERSION = 1;
const MAX_IMPORT_BYTES = 500_000_000; // a browser's longest string is little more

export function asJson(conversations) {
  return `${JSON.stringify({format: FORMAT, version: VERSION, conversations})}\n`;
}

/** Only the versions that are shown. */
export function asMarkdown(conversation) {
  const parts = [`# ${conversation.title}`];
  for (const index of pathTo(conversation, conversation.last)) {
    const message = conversation.messages[index];
    parts.push(`## ${message.role === "user" ? "You" : (message.model ?? "Model")}`);
    parts.push(...imagesOf(message).map(file => `![Attached image](${file.image})`), wordsOf(message));
  }
  return `${parts.filter(Boolean).join("\n\n")}\n`;
}

/** Overwrites nothing: one that differs from the stored one is added beside it. */
export async function importFile(file) {
  const counts = {added: 0, known: 0, unreadable: 0};
  for (const conversation of await conversationsIn(file)) {
    if (faultOf(conversation)) {
      counts.unreadable++;
      continue;
    }
    const stored = await store.read(conversation.id);
    if (JSON.stringify(stored?.messages) === JSON.stringify(conversation.messages)) {
      counts.known++;
      continue;
    }
    await store.put({...conversation, id: stored ? newId() : conversation.id, revision: 1});
    counts.added++;
  }
  return counts;
}

async function conversationsIn(file) {
  if (file.size > MAX_IMPORT_BYTES) throw new Error(`it is over the limit of ${MAX_IMPORT_BYTES / 1e6} MB`);
  const exported = await readText(file).then(JSON.parse).catch(() => null);
  if (exported?.format === FORMAT && exported.version > VERSION) throw new Error("a newer localspec wrote it");
  if (exported?.format !== FORMAT || !Array.isArray(exported.conversations)) {
    throw new Error("it is not a whole JSON file that this page exported");
  }
  return exported.conversations;
}
