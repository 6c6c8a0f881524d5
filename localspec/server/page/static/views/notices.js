// Messages from the page itself: above the composer, or only to a screen reader.

import {button, byId, element, iconButton, setText} from "../dom.js";

const shown = new Map();

/** It replaces any other on that topic. `actions` maps labels to functions. */
export function notify(topic, text, actions = {}) {
  dismiss(topic);
  const closing = action => () => {
    dismiss(topic);
    byId("message").focus();
    action?.();
  };
  const buttons = Object.entries(actions).map(([label, action]) => button(label, closing(action)));
  const close = iconButton("close", "Dismiss", closing());
  shown.set(topic, element("div", {className: "notice"}, element("p", {}, text), ...buttons, close));
  byId("notices").append(shown.get(topic));
}

export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

export function announce(text) {
  setText(byId("announcer"), text);
}

/** Runs `work`, and says so if it fails. */
export async function attempt(failure, work) {
  dismiss("failure");
  try {
    await work();
  } catch (error) {
    notify("failure", `${failure}: ${reasonOf(error)}.`);
  }
}

export function reasonOf(error) {
  if (error.name === "QuotaExceededError") return "the browser's storage is full";
  if (error.name === "VersionError") return "a newer localspec has changed the browser's storage";
  if (error instanceof DOMException) return `the browser refuses storage (${error.name})`;
  return error.message.replace(/\.$/, "");
}
