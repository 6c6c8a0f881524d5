// The model's name or picker in the header, and the form for the API key.

import * as api from "../data/api.js";
import * as models from "../data/models.js";
import {byId, element, setText} from "../dom.js";
import {dismiss, notify} from "./notices.js";

const picker = byId("model");
const keyForm = byId("key-form");

async function connect() {
  try {
    await models.refresh();
  } catch (error) {
    if (error.kind !== "key") notify("server", error.message, {Retry: connect});
  }
}

function showModels() {
  const {names, chosen} = models;
  if (names.join("\n") !== [...picker.options].map(option => option.value).join("\n")) {
    picker.replaceChildren(...names.map(name => element("option", {value: name}, name)));
  }
  picker.value = chosen.name;
  picker.hidden = names.length < 2;
  setText(byId("model-name"), picker.hidden ? chosen.name : "");
  setText(byId("draft-name"), chosen.draft ? `drafted by ${chosen.draft}` : "");
  dismiss("server");
  if (keyForm.contains(document.activeElement)) byId("message").focus();
  keyForm.hidden = true;
  keyForm.reset();
}

function askForKey(problem) {
  keyForm.hidden = false;
  setText(byId("key-problem"), `${problem} Enter the one that the server was given with --api-key.`);
  byId("key").focus();
  byId("key").select();
}

export function start() {
  models.changed.listen(showModels);
  api.keyRefused.listen(askForKey);
  picker.onchange = () => {
    models.prefer(picker.value);
    connect();
  };
  keyForm.onsubmit = event => {
    event.preventDefault();
    setText(byId("key-problem"), "Checking the key…");
    api.useKey(byId("key").value.trim(), byId("remember-key").checked);
    connect();
  };
  connect();
}
