// The models that the server offers for chat, and what it says of the chosen one.

import * as api from "./api.js";
import * as settings from "./settings.js";
import {Signal} from "./signal.js";

export const changed = new Signal();
export let names = [];
export let chosen = null;
let preferred = settings.get("model"); // read once, so that two tabs can use two models
let asked = 0;

export function prefer(name) {
  preferred = name;
  settings.set({model: name});
}

/** Asks again, since the server may have been restarted with other models. */
export async function refresh(signal) {
  const turn = ++asked;
  const listed = (await api.get("v1/models", signal)).data;
  const offered = listed.filter(model => model.capabilities?.includes("completion") ?? true);
  if (!offered.length) throw new api.ServerError("This server has no model that can chat. Serve one that writes text.");
  const entry = offered.find(model => model.id === preferred) ?? offered[0];
  names = offered.map(model => model.id);
  let model = null;
  try {
    model = described(entry, await api.get(`props?model=${encodeURIComponent(entry.id)}`, signal));
    return model;
  } finally {
    if (turn === asked) {
      chosen = model ?? described(entry, {}); // a model that fails must not hide the picker
      changed.send();
    }
  }
}

function described(entry, props) {
  const defaults = Object.entries(props.default_generation_settings?.params ?? {});
  return {
    name: entry.id,
    draft: props.draft_model,
    contextSize: props.default_generation_settings?.n_ctx,
    sampling: Object.fromEntries(defaults.filter(([name]) => settings.SAMPLING.includes(name))),
    seesImages: Boolean(props.modalities?.vision),
    roundingCaveat: props.rounding_caveat ?? "",
    isUnloaded: entry.status?.value === "unloaded",
  };
}
