// One of the model's messages, with its rerun beside it, and what can be done with it.

import {laterStart} from "../data/context.js";
import {textOf} from "../data/conversation.js";
import * as generation from "../data/generation.js";
import {button, byId, element, icon, iconButton, setChildren, setText} from "../dom.js";
import {AnswerView} from "./answer.js";
import {copy} from "./clipboard.js";
import {follow, holdStill} from "./scrolling.js";
import {Versions} from "./versions.js";
import {isFinished, verdictOf} from "./wording.js";

export class ReplyView {
  #versions = new Versions();
  #copy = iconButton("copy", "Copy reply", pressed => copy(textOf(this.#reply.runs), pressed));
  #regenerate = iconButton("again", "Regenerate", () => this.#start(generation.answer, this.#reply.parent));
  #rerun = button("Rerun without speculation", () => this.#startRerun(), "quiet");
  #actions = element("div", {className: "row actions"}, this.#versions.node, this.#copy, this.#regenerate, this.#rerun);
  #verdict = element("p", {className: "verdict"});
  #columns = element("div", {className: "columns"});
  #plain = null;
  #speculative;
  #chat;
  #reply;

  constructor(chat, reply) {
    this.#chat = chat;
    this.#reply = reply;
    this.#speculative = new AnswerView(reply, "With speculation");
    this.#rerun.prepend(icon("compare"));
    this.node = element("article", {className: "reply"}, element("h2", {className: "spoken"}, "Reply"), this.#columns);
  }

  update(index, siblings) {
    const {job} = this.#chat;
    const reply = this.#reply;
    const isContinued = reply.request?.prefixLength > 0;
    const jobOf = answer => (job?.answer === answer ? job : null);
    this.node.ariaBusy = String(Boolean(jobOf(reply)));
    this.#speculative.update(jobOf(reply), isContinued, this.#remedies(index));

    if (this.#plain?.answer !== reply.rerun) {
      this.#plain = reply.rerun && new AnswerView(reply.rerun, "Without speculation");
    }
    this.#plain?.update(jobOf(reply.rerun), isContinued, {});
    const verdict = reply.rerun && isFinished(reply.rerun) ? verdictOf(reply) : {isSame: false, text: ""};
    this.#verdict.classList.toggle("same", verdict.isSame);
    setText(this.#verdict, verdict.text);

    this.#versions.update(this.#chat, index, siblings);
    this.#actions.hidden = Boolean(jobOf(reply));
    this.#copy.hidden = !reply.runs.length;
    this.#rerun.hidden = !(isFinished(reply) && reply.request);
    this.#rerun.ariaDisabled = String(Boolean(job));
    this.#regenerate.ariaDisabled = String(Boolean(job));
    this.#columns.classList.toggle("compared", Boolean(this.#plain));
    const comparison = this.#plain ? [this.#plain.node, this.#verdict] : [];
    setChildren(this.#columns, [this.#speculative.node, this.#actions, ...comparison]);
  }

  /** Only the last reply can go on, since later ones were answers to its text as it stands. */
  #remedies(index) {
    const {conversation, job} = this.#chat;
    const reply = this.#reply;
    if (job || index !== conversation.last || reply.status === "done") return {};
    const resume = overrides => () => this.#start(generation.resume, reply, overrides);
    if (reply.status === "full" || reply.status === "overflow") {
      // A retry helps once the server has a larger context, or if it was the thinking that filled it.
      const retry = {Retry: resume()};
      if (laterStart(conversation) === null) return {...retry, "Start a new chat": () => byId("new-chat").click()};
      return {"Leave out older messages and go on": () => this.#start(generation.makeRoomAndResume, reply), ...retry};
    }
    if (!reply.runs.length) {
      return reply.status === "limit" ? {"Retry without a limit": resume({max_tokens: -1})} : {Retry: resume()};
    }
    if (reply.status !== "failed") return {Continue: resume()};
    return {Retry: () => this.#start(generation.answer, reply.parent), Continue: resume()};
  }

  #start(work, ...details) {
    work(this.#chat, ...details);
    follow();
    byId("scroller").focus(); // the pressed button is gone
  }

  #startRerun() {
    const {messages, last} = this.#chat.conversation;
    holdStill(this.#rerun, () => generation.rerun(this.#chat, this.#reply));
    if (messages[last] === this.#reply) follow(); // on a narrow screen it grows below the button
  }
}
