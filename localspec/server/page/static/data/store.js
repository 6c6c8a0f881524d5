// Conversations in IndexedDB, one entry each, which every tab of this address shares.

import {openDB} from "../vendor/idb/index.js";
import {newId} from "./conversation.js";
import {Signal} from "./signal.js";

const STORE = "conversations";

export const changedElsewhere = new Signal();
const otherTabs = new BroadcastChannel("localspec.conversations");
otherTabs.onmessage = event => changedElsewhere.send(event.data);
let opened = null;

/** Opens it again after a failure, or after the browser or a newer page has closed it. */
function database() {
  opened ??= openDB("localspec", 1, {
    upgrade(made) {
      made.createObjectStore(STORE, {keyPath: "id"}).createIndex("listing", ["updated", "title"]);
    },
    blocking(_from, _to, event) {
      event.target.close();
      opened = null;
    },
    terminated() {
      opened = null;
    },
  }).catch(error => {
    opened = null;
    throw error;
  });
  return opened;
}

async function transact(mode, work) {
  const transaction = (await database()).transaction(STORE, mode);
  const [result] = await Promise.all([work(transaction.store), transaction.done]);
  return result;
}

/** Reads only keys, so it costs little however many images are stored. A damaged entry is listed too. */
export function list() {
  return transact("readonly", async store => {
    const entries = new Map((await store.getAllKeys()).map(id => [id, {id, title: "Unreadable", updated: 0}]));
    for (let cursor = await store.index("listing").openKeyCursor(); cursor; cursor = await cursor.continue()) {
      const [updated, title] = cursor.key;
      entries.set(cursor.primaryKey, {id: cursor.primaryKey, title: String(title), updated: Number(updated) || 0});
    }
    return [...entries.values()];
  });
}

/** Unchecked: see `faultOf`. */
export const read = id => transact("readonly", store => store.get(id));

/** If another tab has saved it since this one read it, both are kept: this one gets a new id. */
export async function save(conversation) {
  const identity = await transact("readwrite", async store => {
    const stored = await store.get(conversation.id);
    const isForked = stored && stored.revision !== conversation.revision;
    const fields = isForked
      ? {id: newId(), title: `${conversation.title} (copy)`, revision: 1}
      : {id: conversation.id, title: (stored ?? conversation).title, revision: conversation.revision + 1};
    await store.put({...conversation, ...fields});
    return fields;
  });
  Object.assign(conversation, identity);
  otherTabs.postMessage(identity.id);
}

/** No new revision, so that a reply under way in another tab is not forked. */
export async function rename(id, title) {
  await transact("readwrite", async store => {
    const stored = await store.get(id);
    if (stored) await store.put({...stored, title});
  });
  otherTabs.postMessage(id);
}

export async function put(entry) {
  await transact("readwrite", store => store.put(entry));
  otherTabs.postMessage(entry.id);
}

export async function remove(id) {
  await transact("readwrite", store => store.delete(id));
  otherTabs.postMessage(id);
}
