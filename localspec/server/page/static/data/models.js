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

/** Loads nothing, so that opening the page or looking through the picker never displaces a model that is in use. */
export async function refresh() {
  const turn = ++asked;
  const entry = await chosenEntry();
  publish(turn, described(entry, isUnloaded(entry) ? {} : await propertiesOf(entry)));
}

/** For a reply. It asks again, since the server may have been restarted with other models. */
export async function load(signal, onWait) {
  const turn = ++asked;
  const entry = await chosenEntry(signal);
  if (isUnloaded(entry)) {
    publish(turn, described(entry, {}));
    onWait();
  }
  const model = described(entry, await propertiesOf(entry, signal));
  publish(turn, model);
  return model;
}

const isUnloaded = entry => entry.status?.value === "unloaded";
const propertiesOf = (entry, signal) => api.get(`props?model=${encodeURIComponent(entry.id)}`, signal);

async function chosenEntry(signal) {
  const listed = (await api.get("v1/models", signal)).data;
  const offered = listed.filter(model => model.capabilities.includes("completion"));
  if (!offered.length) throw new api.ServerError("This server has no model that can chat. Serve one that writes text.");
  names = offered.map(model => model.id);
  return offered.find(model => model.id === preferred) ?? offered[0];
}

function publish(turn, model) {
  if (turn !== asked) return;
  chosen = model;
  changed.send();
}

function described(entry, properties) {
  const {n_ctx: contextSize = entry.max_model_len, params = {}} = properties.default_generation_settings ?? {};
  return {
    name: entry.id,
    draft: properties.draft_model,
    contextSize,
    sampling: Object.fromEntries(Object.entries(params).filter(([name]) => settings.SAMPLING.includes(name))),
    seesImages: properties.modalities?.vision ?? entry.capabilities.includes("vision"),
    roundingCaveat: properties.rounding_caveat ?? "",
  };
}
