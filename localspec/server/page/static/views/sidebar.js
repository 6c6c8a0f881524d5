// The list of conversations. The address names the one that is shown, so a reload or a new tab finds it.

import * as chats from "../data/chats.js";
import {byId, element, iconButton, setChildren} from "../dom.js";
import {manage} from "./library.js";
import {attempt} from "./notices.js";

const sidebar = byId("sidebar");
const isNarrow = matchMedia("(width < 50rem)");
let items = new Map();
let listings = 0;
let openings = 0; // while one is under way, the address is ahead of the chat

function setOpen(isOpen) {
  sidebar.hidden = !isOpen;
  byId("toggle-sidebar").ariaExpanded = String(isOpen);
  byId("chat").inert = isOpen && isNarrow.matches; // there the list covers it
}

function closeIfCovering() {
  if (!byId("chat").inert) return;
  setOpen(false);
  byId("toggle-sidebar").focus();
}

function itemOf({id, title}) {
  const link = element("a", {href: `#${id}`, title, dir: "auto", onclick: closeIfCovering}, title);
  const options = iconButton("more", `Rename, export or delete ${title}`, () => {
    closeIfCovering();
    manage(id, title);
  });
  return element("li", {}, link, options);
}

async function showList() {
  const turn = ++listings;
  const {entries, isRefused} = await chats.list();
  if (turn !== listings) return;
  const wanted = byId("search").value.trim().toLowerCase();
  const before = items;
  items = new Map();
  for (const entry of entries.filter(({title}) => title.toLowerCase().includes(wanted))) {
    const old = before.get(entry.id);
    const item = old?.firstChild.title === entry.title ? old : itemOf(entry);
    item.firstChild.ariaCurrent = entry.id === chats.current.conversation.id ? "page" : null;
    items.set(entry.id, item);
  }
  const whyEmpty = isRefused ? "The browser's storage cannot be read." : "No conversations yet.";
  const none = element("li", {className: "none"}, entries.length ? "No title has that." : whyEmpty);
  setChildren(byId("conversations"), items.size ? [...items.values()] : [none]);
  byId("export-all").disabled = !entries.length;
}

function showAddress() {
  const {id, title, messages} = chats.current.conversation;
  const hash = messages.length ? `#${id}` : "";
  document.title = title ? `${title} · localspec` : "localspec";
  if (!openings && location.hash !== hash) history.replaceState(null, "", hash || location.pathname);
}

async function followAddress() {
  const id = location.hash.slice(1);
  openings++;
  await attempt("That conversation cannot be opened", () => (id ? chats.open(id) : chats.openNew()));
  openings--;
  showAddress();
}

export async function start() {
  chats.listChanged.listen(showList);
  chats.listChanged.listen(showAddress);
  byId("search").oninput = showList;
  byId("new-chat").onclick = () => {
    if (location.hash) history.pushState(null, "", location.pathname);
    chats.openNew();
    closeIfCovering();
    byId("message").focus();
  };
  byId("toggle-sidebar").onclick = () => {
    setOpen(sidebar.hidden);
    if (isNarrow.matches) byId("close-sidebar").focus();
  };
  byId("close-sidebar").onclick = closeIfCovering;
  byId("scrim").onclick = closeIfCovering;
  byId("import-file").addEventListener("change", closeIfCovering);
  sidebar.onkeydown = event => {
    if (event.key === "Escape") closeIfCovering();
  };
  isNarrow.onchange = () => setOpen(!isNarrow.matches);
  isNarrow.onchange();
  addEventListener("hashchange", followAddress);
  if (location.hash) await followAddress();
  showList();
}
