// Renaming, exporting, importing and deleting conversations, and what is said when one could not be saved.

import * as chats from "../data/chats.js";
import {asJson, asMarkdown, importFile} from "../data/transfer.js";
import {faultOf} from "../data/validation.js";
import {byId, count, counted, element} from "../dom.js";
import {attempt, dismiss, notify, reasonOf} from "./notices.js";

const DOWNLOAD_MS = 60_000; // how long the browser has to start one
const dialog = byId("manage");
let warned = "";

function download(title, extension, text) {
  const name = title.replace(/[^\p{L}\p{N}]+/gu, " ").trim().slice(0, 60) || "conversation";
  const href = URL.createObjectURL(new Blob([text], {type: "application/octet-stream"}));
  element("a", {href, download: `${name}.${extension}`}).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

export function manage(id, title) {
  return attempt("That conversation cannot be read", async () => {
    const entry = await chats.entry(id);
    const closing = action => () => {
      dialog.close();
      action?.();
    };
    byId("title").value = title;
    for (const name of ["title", "rename", "export-markdown"]) byId(name).disabled = Boolean(faultOf(entry));
    const rename = () => chats.rename(id, byId("title").value.trim());
    byId("manage-form").onsubmit = () => attempt("It was not renamed", rename);
    byId("export-markdown").onclick = closing(() => download(title, "md", asMarkdown(entry)));
    byId("export-json").onclick = closing(() => download(title, "json", asJson([entry])));
    byId("delete").onclick = closing(() => remove(id, title));
    byId("close-manage").onclick = closing();
    dialog.showModal();
    byId("title").select();
  });
}

function remove(id, title) {
  return attempt("It was not deleted", async () => {
    const restore = await chats.remove(id);
    notify("deleted", `Deleted “${title}”.`, {Undo: () => attempt("It was not restored", restore)});
    byId("message").focus();
    for (const chat of chats.unsaved()) chat.save(); // there may be room now
  });
}

function exportAll() {
  return attempt("Nothing was exported", async () => {
    const entries = await Promise.all((await chats.list()).entries.map(({id}) => chats.entry(id)));
    download("localspec conversations", "json", asJson(entries));
  });
}

async function importChosen({target}) {
  const [file] = target.files;
  target.value = "";
  await attempt(`Importing ${file.name} failed`, async () => {
    const {added, known, unreadable} = await importFile(file);
    const parts = [`Imported ${counted(added, "conversation")}.`];
    if (known) parts.push(`Already here: ${count(known)}.`);
    if (unreadable) parts.push(`Left out as damaged or from a newer localspec: ${count(unreadable)}.`);
    notify("import", parts.join(" "));
  });
  chats.listChanged.send();
}

function warnOfUnsaved() {
  const unsaved = chats.unsaved();
  const names = unsaved.map(chat => `“${chat.conversation.title}”`).join(", ");
  if (names === warned) return;
  warned = names;
  if (!names) return dismiss("unsaved");
  const text = `Not saved, because ${reasonOf(unsaved[0].saveError)}: ${names}. Export before you close this tab.`;
  notify("unsaved", text, {"Export all": exportAll});
}

export function start() {
  byId("export-all").onclick = exportAll;
  byId("import").onclick = () => byId("import-file").click();
  byId("import-file").onchange = importChosen;
  chats.listChanged.listen(warnOfUnsaved);
  chats.forked.listen(({conversation}) => {
    notify("forked", `Another tab changed it too. Both are kept: this conversation is now “${conversation.title}”.`);
  });
  addEventListener("beforeunload", event => {
    if (chats.unsaved().length || chats.isWriting()) event.preventDefault();
  });
}
