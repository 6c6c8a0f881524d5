// The conversations that this tab holds: the one shown, those with a reply under way, and those not saved.

import {newConversation} from "./conversation.js";
import {Signal} from "./signal.js";
import * as store from "./store.js";
import {faultOf} from "./validation.js";

export const changed = new Signal(); // the shown chat, or which chat that is
export const listChanged = new Signal();
export const forked = new Signal();
const held = new Set();

class Chat {
  job = null; // {answer, controller, isLoading, contextSize}, while a reply or a rerun is written
  saveError = null;
  isDeleted = false;
  #saving = Promise.resolve();
  #pendingSaves = 0;

  constructor(conversation) {
    this.conversation = conversation;
  }

  get isAheadOfStore() {
    return Boolean(this.job || this.saveError || this.#pendingSaves);
  }

  /** Shows a change and saves it. */
  commit() {
    if (this === current) changed.send();
    this.save();
  }

  /** One at a time, or a save would take the one before it for another tab's. */
  save() {
    if (!this.isDeleted) held.add(this);
    this.#pendingSaves++;
    this.#saving = this.#saving.then(async () => {
      const {id} = this.conversation;
      try {
        if (!this.isDeleted) await store.save(this.conversation);
        this.saveError = null;
      } catch (error) {
        this.saveError = error ?? new Error("the write was cancelled");
      }
      this.#pendingSaves--;
      if (!this.isAheadOfStore) held.delete(this);
      if (this.conversation.id !== id) forked.send(this);
      listChanged.send();
    });
  }

  saved() {
    return this.#saving;
  }
}

export let current = new Chat(newConversation());
let openings = 0;

const find = id => [current, ...held].find(chat => chat.conversation.id === id);
export const unsaved = () => [...held].filter(chat => chat.saveError);
export const isWriting = () => [...held].some(chat => chat.job);

function show(chat) {
  current = chat;
  changed.send();
  listChanged.send();
}

export function openNew() {
  openings++;
  show(new Chat(newConversation()));
}

/** Throws, with words for the user, if it cannot be shown. */
export async function open(id) {
  const turn = ++openings;
  const chat = find(id) ?? new Chat(checked(await store.read(id)));
  if (turn === openings) show(chat);
}

function checked(conversation) {
  if (!conversation) throw new Error("it is not in this browser");
  const fault = faultOf(conversation);
  if (fault) throw new Error(`it ${fault}. It is left as it is, and you can export it as JSON or delete it`);
  return conversation;
}

/** The newest first. If the browser refuses storage, those in memory are still listed. */
export async function list() {
  const stored = await store.list().catch(() => null);
  const entries = new Map(stored?.map(entry => [entry.id, entry]));
  for (const {conversation} of unsaved()) entries.set(conversation.id, conversation);
  return {entries: [...entries.values()].sort((one, other) => other.updated - one.updated), isRefused: !stored};
}

/** As it stands, even if damaged. */
export async function entry(id) {
  return find(id)?.conversation ?? store.read(id);
}

export async function rename(id, title) {
  const chat = find(id);
  await chat?.saved();
  if (!chat || chat.conversation.revision) await store.rename(id, title);
  if (chat) chat.conversation.title = title;
  listChanged.send();
}

/** Returns a function that puts it back. */
export async function remove(id) {
  const chat = find(id);
  await chat?.saved();
  const removed = await entry(id);
  if (!chat || removed.revision) await store.remove(id);
  if (chat) {
    chat.isDeleted = true;
    chat.job?.controller.abort();
    held.delete(chat);
  }
  if (chat === current) openNew();
  listChanged.send();
  return async () => {
    if (chat) new Chat(removed).save();
    else await store.put(removed);
    listChanged.send();
  };
}

store.changedElsewhere.listen(async id => {
  const chat = current;
  const stored = chat.conversation.id === id ? await store.read(id).catch(() => null) : null;
  if (stored !== null && chat === current && !chat.isAheadOfStore) follow(chat, stored);
  listChanged.send();
});

function follow(chat, stored) {
  if (!stored) return openNew();
  if (faultOf(stored) || stored.revision < chat.conversation.revision) return;
  // A message that stays the same object keeps its view, with any edit that is being typed there.
  const before = chat.conversation.messages;
  const messages = stored.messages.map((message, index) => {
    return JSON.stringify(message) === JSON.stringify(before[index]) ? before[index] : message;
  });
  Object.assign(chat.conversation, stored, {messages});
  changed.send();
}
