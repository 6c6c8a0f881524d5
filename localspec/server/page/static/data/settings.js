// What the user has chosen, for every conversation and tab. Each value is text, and "" is the default.

import {Signal} from "./signal.js";
import {read, write} from "./web-storage.js";

export const SAMPLING = [
  "temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty",
];
const NUMBERS = [...SAMPLING, "max_tokens", "seed", "draft_tokens"];

export const changed = new Signal();
let values = read("localStorage", "settings");

export function get(name) {
  return typeof values[name] === "string" ? values[name] : "";
}

/** Returns whether the browser kept them. */
export function set(changes) {
  values = {...values, ...changes};
  changed.send();
  return write("localStorage", "settings", values);
}

/** As fields of a request. */
export function options() {
  const chosen = NUMBERS.filter(get).map(name => [name, Number(get(name))]);
  if (get("reasoning_effort")) chosen.push(["reasoning_effort", get("reasoning_effort")]);
  return Object.fromEntries(chosen);
}

addEventListener("storage", () => {
  values = read("localStorage", "settings");
  changed.send();
});
