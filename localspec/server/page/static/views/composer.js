// Where the next message is typed, with its attachments and its prediction.

import {MAX_ATTACHMENTS, readAttachment} from "../data/attachments.js";
import * as chats from "../data/chats.js";
import {pathTo, wordsOf} from "../data/conversation.js";
import {ask} from "../data/generation.js";
import * as models from "../data/models.js";
import * as settings from "../data/settings.js";
import {read, write} from "../data/web-storage.js";
import {byId, iconButton, once, submitOnEnter} from "../dom.js";
import {showGauge} from "./gauge.js";
import {dismiss, notify} from "./notices.js";
import {attachmentItem} from "./question.js";
import {follow} from "./scrolling.js";

const message = byId("message");
const prediction = byId("prediction");
const drafts = new Map(); // what is not sent yet, by conversation
let shownChat = null;
let attachments = [];
let reading = 0; // files that are not attached yet

const draftName = ({conversation}) => `draft.${conversation.messages.length ? conversation.id : "new"}`;
const isEmpty = () => !message.value.trim() && !attachments.length;

function question() {
  const text = message.value.replace(/^\s*\n/, "").trimEnd(); // pasted code keeps its first indent
  return {text, attachments, prediction: byId("prediction-box").hidden ? "" : prediction.value};
}

function keepDraft() {
  const draft = {...question(), text: message.value};
  drafts.set(draftName(chats.current), draft);
  write("sessionStorage", draftName(chats.current), draft.text ? {text: draft.text} : null);
  update();
}

function showDraft(draft) {
  message.value = draft.text ?? "";
  prediction.value = draft.prediction ?? "";
  attachments = draft.attachments ?? [];
  showPrediction(Boolean(draft.prediction));
  showAttachments();
}

function showPrediction(isShown) {
  byId("prediction-box").hidden = !isShown;
  byId("toggle-prediction").ariaExpanded = String(isShown);
}

function showAttachments() {
  const items = attachments.map(file => attachmentItem(file, iconButton("close", `Remove ${file.name}`, () => {
    setAttachments(attachments.filter(other => other !== file));
    message.focus();
  })));
  byId("attachments").replaceChildren(...items);
}

function setAttachments(files) {
  attachments = files;
  showAttachments();
  keepDraft();
}

async function attach(files) {
  const problems = new Set();
  dismiss("attachment");
  reading++;
  for (const file of files) {
    try {
      if (attachments.length >= MAX_ATTACHMENTS) throw new Error(`A message takes up to ${MAX_ATTACHMENTS} files.`);
      const attachment = await readAttachment(file, models.chosen?.seesImages ?? true);
      setAttachments([...attachments, attachment]);
    } catch (error) {
      problems.add(error.message);
    }
  }
  reading--;
  update();
  if (problems.size) notify("attachment", [...problems].join(" "));
}

function send(event) {
  event.preventDefault();
  const chat = chats.current;
  if (chat.job || reading || isEmpty()) return;
  const asked = question();
  showDraft({});
  keepDraft();
  dismiss("attachment");
  ask(chat, chat.conversation.last, asked);
  follow();
}

function stop() {
  chats.current.job?.controller.abort();
}

function lastReply() {
  const {conversation} = chats.current;
  const messages = pathTo(conversation, conversation.last).map(index => conversation.messages[index]);
  return messages.findLast(other => other.runs?.length);
}

function update() {
  const chat = chats.current;
  const name = draftName(chat);
  if (chat !== shownChat) showDraft(drafts.get(name) ?? {text: read("sessionStorage", name).text});
  shownChat = chat;
  if (!chat.job && document.activeElement === byId("stop")) message.focus();
  // Stop is a button of its own, so that a double click on Send cannot reach it.
  byId("stop").hidden = !chat.job;
  byId("send").ariaDisabled = String(Boolean(chat.job || reading || isEmpty()));
  byId("predict-last").hidden = !lastReply();
  fitMessage();
  showGauge({role: "user", ...question()});
}

function fitMessage() {
  // Were the composer to shrink while the text is measured, the transcript would lose its place.
  message.form.style.minHeight = `${message.form.offsetHeight}px`;
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
  message.form.style.minHeight = "";
}

function acceptFiles() {
  byId("attach").onclick = () => byId("attach-file").click();
  byId("attach-file").onchange = ({target}) => {
    attach([...target.files]);
    target.value = "";
  };
  message.onpaste = event => {
    // A spreadsheet offers a picture of the cells beside their text.
    if (!event.clipboardData.files.length || event.clipboardData.getData("text/plain").trim()) return;
    event.preventDefault();
    attach([...event.clipboardData.files]);
  };
  document.ondragover = event => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  document.ondrop = event => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  };
}

export function start() {
  for (const signal of [chats.changed, settings.changed, models.changed]) signal.listen(update);
  message.form.onsubmit = send;
  message.oninput = keepDraft;
  prediction.oninput = keepDraft;
  submitOnEnter(message);
  acceptFiles();
  byId("stop").onclick = once(stop);
  byId("chat").onkeydown = event => {
    if (event.key === "Escape" && !event.isComposing) stop();
  };
  byId("toggle-prediction").onclick = () => {
    showPrediction(byId("prediction-box").hidden);
    prediction.focus();
    keepDraft();
  };
  byId("predict-last").onclick = () => {
    prediction.value = wordsOf(lastReply());
    keepDraft();
  };
  addEventListener("resize", fitMessage);
  update();
}
