// The settings dialog, and the settings that change how the page looks.

import * as models from "../data/models.js";
import * as settings from "../data/settings.js";
import {byId} from "../dom.js";
import {notify} from "./notices.js";

const form = byId("settings-form");
const fields = [...form.querySelectorAll("[name]")];

function set(changes) {
  if (!settings.set(changes)) notify("settings", "The browser did not store the settings. They last until you reload.");
}

function apply() {
  byId("colours").checked = settings.get("colours") !== "off";
  document.body.classList.toggle("colours", byId("colours").checked);
  document.documentElement.dataset.theme = settings.get("theme");
}

function fill() {
  for (const field of fields) field.value = settings.get(field.name);
  for (const name of settings.SAMPLING) {
    const value = models.chosen?.sampling[name];
    form.elements[name].placeholder = value === undefined ? "" : Number(value.toPrecision(6));
  }
}

export function start() {
  settings.changed.listen(apply);
  byId("colours").onchange = ({target}) => set({colours: target.checked ? "" : "off"});
  byId("open-settings").onclick = () => {
    fill();
    byId("settings").showModal();
  };
  form.onchange = ({target}) => {
    if (target.reportValidity()) set({[target.name]: target.value.trim()});
  };
  byId("reset-settings").onclick = () => {
    // The system prompt is the user's own writing, so it stays.
    set(Object.fromEntries(fields.filter(({name}) => name !== "system").map(({name}) => [name, ""])));
    fill();
  };
  apply();
}
