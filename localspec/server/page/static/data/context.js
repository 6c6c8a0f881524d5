// How much of the context a conversation takes, and what to leave out when it is full.
// It asks the server nothing, since counting there would load a model at a key press.

import {givenPath, imagesOf, wordsOf} from "./conversation.js";

// Rough, and used only for what the server has not counted yet.
const BYTES_PER_TOKEN = 4;
const TOKENS_PER_IMAGE = 500;
const TOKENS_PER_TURN = 4;
// Leaving messages out makes the model prefill the rest again, so it is done seldom.
const SHARE_KEPT = 0.5;

const encoder = new TextEncoder();
const guessText = text => encoder.encode(text).length / BYTES_PER_TOKEN;

function guess(message) {
  const content = guessText(wordsOf(message)) + TOKENS_PER_IMAGE * imagesOf(message).length;
  return content && content + TOKENS_PER_TURN;
}

function guessPath(conversation, path) {
  return path.reduce((sum, index) => sum + guess(conversation.messages[index]), 0);
}

/** The server's count at the last finished reply, corrected by a guess at what has changed since. */
export function tokensUsed(conversation, system, draft) {
  const path = givenPath(conversation, conversation.last, conversation.first);
  const now = guessText(system) + guessPath(conversation, path);
  const index = path.findLast(index => conversation.messages[index].contextUsed);
  const {contextUsed, request} = conversation.messages[index] ?? {};
  if (!request) return now + guess(draft);
  const then = guessText(request.system) + guessPath(conversation, givenPath(conversation, index, request.first));
  return (now < then ? (contextUsed * now) / then : contextUsed + now - then) + guess(draft);
}

/** The question to start from so that at most half is left, or else the last. Null if nothing more can go. */
export function laterStart(conversation) {
  const path = givenPath(conversation, conversation.last, conversation.first);
  const whole = guessPath(conversation, path);
  let left = whole;
  let start = null;
  for (const index of path) {
    if (index !== path[0] && conversation.messages[index].role === "user") {
      start = index;
      if (left <= SHARE_KEPT * whole) break;
    }
    left -= guess(conversation.messages[index]);
  }
  return start;
}
