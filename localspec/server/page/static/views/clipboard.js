import {element, icon} from "../dom.js";
import {announce, notify} from "./notices.js";

const TICK_MS = 1500;

export async function copy(text, button) {
  try {
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else copyBySelection(text, button);
  } catch {
    return notify("failure", "The browser does not let this page copy. Select the text and copy it yourself.");
  }
  announce("Copied.");
  button.replaceChildren(icon("done"));
  setTimeout(() => button.replaceChildren(icon("copy")), TICK_MS);
}

/** A page that comes from another machine over plain HTTP has no `navigator.clipboard`. */
function copyBySelection(text, button) {
  const field = document.body.appendChild(element("textarea", {className: "spoken", readOnly: true, value: text}));
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  button.focus({preventScroll: true});
  if (!isCopied) throw new Error("Not copied");
}
