// One of the user's messages, and its editor.

import {ask} from "../data/generation.js";
import {button, byId, element, iconButton, submitOnEnter} from "../dom.js";
import {copy} from "./clipboard.js";
import {follow} from "./scrolling.js";
import {Versions} from "./versions.js";

export function attachmentItem({name, image}, ...more) {
  return element("li", {}, image ? element("img", {src: image, alt: name}) : element("span", {}, name), ...more);
}

export class QuestionView {
  #versions = new Versions();
  #edit = iconButton("edit", "Edit", () => this.#openEditor());
  #chat;
  #message;
  #bubble;
  #actions;

  constructor(chat, message) {
    this.#chat = chat;
    this.#message = message;
    const items = message.attachments.map(file => attachmentItem(file));
    if (message.prediction) items.push(attachmentItem({name: "With a prediction"}));
    const copyButton = iconButton("copy", "Copy message", pressed => copy(message.text, pressed));
    this.#bubble = element("div", {className: "bubble verbatim", dir: "auto", hidden: !message.text}, message.text);
    this.#actions = element("div", {className: "row actions"}, this.#versions.node, copyButton, this.#edit);
    this.node = element(
      "article",
      {className: "question"},
      element("h2", {className: "spoken"}, "You"),
      element("ul", {className: "attachments"}, ...items),
      this.#bubble,
      this.#actions,
    );
  }

  update(index, siblings) {
    this.#versions.update(this.#chat, index, siblings);
    this.#edit.ariaDisabled = String(Boolean(this.#chat.job));
  }

  #openEditor() {
    const {parent, text, attachments, prediction} = this.#message;
    const rows = Math.min(12, text.split("\n").length + 2);
    const field = element("textarea", {value: text, rows, dir: "auto", ariaLabel: "Edited message"});
    const close = () => {
      form.replaceWith(this.#bubble, this.#actions);
      this.#edit.focus();
    };
    const submit = element("button", {className: "primary"}, "Send the edit");
    const form = element("form", {}, field, element("div", {className: "row"}, button("Cancel", close), submit));
    form.onkeydown = event => {
      if (event.key === "Escape" && !event.isComposing) close();
    };
    form.onsubmit = event => {
      event.preventDefault();
      if (this.#chat.job || !(field.value.trim() || attachments.length)) return;
      close();
      ask(this.#chat, parent, {text: field.value, attachments, prediction});
      follow();
      byId("message").focus();
    };
    submitOnEnter(field);
    this.#bubble.remove();
    this.#actions.replaceWith(form);
    field.focus();
  }
}
