// How full the model's context is, with the message that is being typed.

import * as chats from "../data/chats.js";
import {laterStart, tokensUsed} from "../data/context.js";
import * as models from "../data/models.js";
import * as settings from "../data/settings.js";
import {byId, count, once, setText} from "../dom.js";
import {announce} from "./notices.js";

export function showGauge(draft) {
  const {conversation, job} = chats.current;
  const size = models.chosen?.contextSize;
  byId("gauge").hidden = !size;
  if (!size) return;
  const used = tokensUsed(conversation, settings.get("system"), draft);
  const meter = byId("context");
  meter.value = used / size;
  const isNearlyFull = meter.value >= meter.low;
  const state = used >= size ? "Context full" : isNearlyFull ? "Context nearly full" : "Context";
  setText(byId("context-text"), `${state}: ${used ? "about " : ""}${count(used)} of ${count(size)}`);
  byId("make-room").hidden = !isNearlyFull || Boolean(job) || laterStart(conversation) === null;
  byId("make-room").onclick = once(makeRoom);
}

function makeRoom() {
  chats.current.conversation.first = laterStart(chats.current.conversation);
  chats.current.commit();
  announce("The older messages are now left out.");
  byId("message").focus();
}
