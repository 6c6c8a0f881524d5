// Checks a conversation that comes from storage or from a file, before anything else reads it.

import {VERSION} from "./conversation.js";

const SOURCES = ["target", "draft", "lookup", "prediction", "grammar"];
const STATUSES = ["writing", "done", "limit", "full", "stopped", "failed", "overflow"];

const isText = value => typeof value === "string";
const isObject = value => typeof value === "object" && value !== null;
const optional = check => value => value === undefined || check(value);
const listOf = check => value => Array.isArray(value) && value.every(check);
const shaped = checks => value => isObject(value) && Object.keys(checks).every(name => checks[name](value[name]));
const isIndexBelow = (value, end) => value === null || (Number.isInteger(value) && value >= 0 && value < end);

const areRuns = listOf(run => Array.isArray(run) && SOURCES.includes(run[0]) && isText(run[1]));
const isImage = shaped({name: isText, image: url => isText(url) && /^data:image\/(png|jpeg);base64,/.test(url)});
const isTextFile = shaped({name: isText, text: isText, image: url => url === undefined});
const isQuestion = shaped({
  role: role => role === "user",
  text: isText,
  prediction: isText,
  attachments: listOf(file => isImage(file) || isTextFile(file)),
});
const isAnswer = shaped({
  runs: areRuns,
  thinking: areRuns,
  status: status => STATUSES.includes(status),
  model: optional(isText),
  error: optional(isText),
  figures: optional(shaped({tokens: Number.isFinite, speed: Number.isFinite})),
  contextUsed: optional(Number.isFinite),
});
const isReply = shaped({
  role: role => role === "assistant",
  parent: Number.isInteger,
  request: optional(shaped({options: isObject, system: isText, prefixLength: Number.isInteger})),
  rerun: optional(isAnswer),
});
const isConversation = shaped({
  version: version => version === VERSION,
  id: id => isText(id) && /^\w{1,64}$/.test(id),
  revision: Number.isInteger,
  title: title => isText(title) && title !== "",
  updated: Number.isFinite,
  messages: listOf((message, index) => {
    return (isQuestion(message) || (isReply(message) && isAnswer(message))) && isIndexBelow(message.parent, index);
  }),
});

/** What is wrong with it, as words to follow "it", or "". */
export function faultOf(conversation) {
  if (conversation?.version > VERSION) return "was saved by a newer localspec";
  if (!isConversation(conversation)) return "is damaged";
  const {messages, last, first} = conversation;
  return isIndexBelow(last, messages.length) && isIndexBelow(first, messages.length) ? "" : "is damaged";
}
