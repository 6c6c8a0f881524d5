// The messages of the chat that is shown.

import * as chats from "../data/chats.js";
import {childrenOf, pathTo} from "../data/conversation.js";
import * as generation from "../data/generation.js";
import * as models from "../data/models.js";
import * as settings from "../data/settings.js";
import {button, byId, element, setChildren, setText} from "../dom.js";
import {copy} from "./clipboard.js";
import {announce} from "./notices.js";
import {QuestionView} from "./question.js";
import {ReplyView} from "./reply.js";
import * as scrolling from "./scrolling.js";
import {endingOf, isFinished, verdictOf} from "./wording.js";

// After each paint of a growing reply the page rests this many times as long, so that typing and scrolling stay quick.
const REST_PER_PAINT = 2;

const cut = element(
  "div",
  {className: "row cut"},
  "The model is no longer given the messages above.",
  button("Give them again", giveAll, "quiet"),
);
let shownChat = null;
let views = new Map();
let repaintGrowing = null;
let isPaintPending = false;
let restUntil = 0;

function giveAll() {
  chats.current.conversation.first = null;
  chats.current.commit();
  byId("scroller").focus();
}

function show() {
  const chat = chats.current;
  const {conversation, job} = chat;
  const isAnother = chat !== shownChat;
  const before = isAnother ? new Map() : views;
  const children = childrenOf(conversation);
  const nodes = [];
  shownChat = chat;
  views = new Map();
  repaintGrowing = null;
  for (const index of pathTo(conversation, conversation.last)) {
    const message = conversation.messages[index];
    const view = before.get(message) ?? new (message.role === "user" ? QuestionView : ReplyView)(chat, message);
    const update = () => view.update(index, children.get(message.parent));
    update();
    if (job && [message, message.rerun].includes(job.answer)) repaintGrowing = update;
    if (index === conversation.first) nodes.push(cut);
    nodes.push(view.node);
    views.set(message, view);
  }
  setChildren(byId("messages"), nodes);
  byId("welcome").hidden = nodes.length > 0;
  byId("system").hidden = !settings.get("system");
  setText(byId("system").lastChild, settings.get("system"));
  if (job) announce("Writing.");
  if (isAnother) scrolling.follow();
}

function paintSoon(chat) {
  if (chat !== shownChat || isPaintPending) return;
  isPaintPending = true;
  requestAnimationFrame(paint);
}

function paint() {
  const start = performance.now();
  if (start < restUntil) return requestAnimationFrame(paint);
  isPaintPending = false;
  repaintGrowing?.();
  scrolling.keepUp();
  const end = performance.now();
  restUntil = end + REST_PER_PAINT * (end - start);
}

/** A reply is read out once, at its end. Token by token it would be noise. */
function announceEnd(chat, answer) {
  if (chat !== shownChat) return announce(`The reply in ${chat.conversation.title} has ended.`);
  const original = chat.conversation.messages.find(message => message.rerun === answer);
  if (original) return announce(isFinished(answer) ? verdictOf(original).text : endingOf(answer));
  const text = views.get(answer)?.node.querySelector(".column > .text").innerText ?? "";
  announce(`${text} ${endingOf(answer)}`);
}

export function start() {
  for (const signal of [chats.changed, settings.changed, models.changed]) signal.listen(show);
  generation.progressed.listen(paintSoon);
  generation.ended.listen(announceEnd);
  byId("messages").onclick = event => {
    const pressed = event.target.closest(".copy-code");
    if (pressed) copy(pressed.closest(".code").querySelector("pre").textContent, pressed);
  };
  scrolling.start();
  show();
}
