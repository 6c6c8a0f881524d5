// One column of a reply: its thinking, its text, its figures, and why it ended if it is not whole.

import * as settings from "../data/settings.js";
import {button, element, setText} from "../dom.js";
import {TextView} from "../text/text-view.js";
import {endingOf, figuresOf} from "./wording.js";

export class AnswerView {
  #thought = new TextView();
  #text = new TextView();
  #summary = element("summary");
  #thinking = element("details", {className: "thinking"}, this.#summary, this.#thought.node);
  #figures = element("p", {className: "figures"});
  #ending = element("div", {className: "notice ending"});
  #endingShown = "";

  constructor(answer, heading) {
    this.answer = answer;
    const parts = [element("h3", {}, heading), this.#thinking, this.#text.node, this.#figures, this.#ending];
    this.node = element("div", {className: "column"}, ...parts);
  }

  /** `job` is null unless this answer is being written. `remedies` maps labels to functions. */
  update(job, isContinued, remedies) {
    const {answer} = this;
    const style = {isGrowing: Boolean(job), asSource: settings.get("view") === "source"};
    const isThinking = Boolean(job) && !answer.runs.length;
    this.#thinking.hidden = !answer.thinking.length;
    this.#thinking.ontoggle = () => this.#thinking.open && this.#thought.show(answer.thinking, style);
    this.#thinking.ontoggle();
    this.#summary.classList.toggle("waiting", isThinking);
    setText(this.#summary, isThinking ? "Thinking…" : "Thinking");
    this.#text.show(answer.runs, style);

    const isWaiting = Boolean(job) && !answer.figures;
    const waiting = job?.isLoading ? "Loading the model…" : "Reading the prompt…";
    this.#figures.classList.toggle("waiting", isWaiting);
    setText(this.#figures, isWaiting ? waiting : figuresOf(answer, isContinued));
    this.#showEnding(job ? "" : endingOf(answer), remedies);
  }

  #showEnding(text, remedies) {
    const state = [text, ...Object.keys(remedies)].join("\n");
    this.#ending.hidden = !text;
    if (state === this.#endingShown) return;
    this.#endingShown = state;
    const buttons = Object.entries(remedies).map(([label, action]) => button(label, action));
    this.#ending.replaceChildren(element("p", {}, text), ...buttons);
  }
}
