// Has replies written: new ones, continuations, and reruns without speculation.

import * as api from "./api.js";
import {laterStart} from "./context.js";
import {add, asTurns, extend, givenPath, newAnswer, textOf} from "./conversation.js";
import * as models from "./models.js";
import * as settings from "./settings.js";
import {Signal} from "./signal.js";

const SAVE_EVERY_MS = 2000;

export const progressed = new Signal();
export const ended = new Signal();

export function ask(chat, parent, question) {
  add(chat.conversation, parent, {role: "user", ...question});
  return answer(chat, chat.conversation.last);
}

/** Adds a version of the reply to that question. */
export function answer(chat, question, overrides = {}) {
  const reply = add(chat.conversation, question, {role: "assistant", ...newAnswer()});
  return resume(chat, reply, overrides);
}

/** Goes on from the end of the reply's text, or starts again if it has none. */
export function resume(chat, reply, overrides = {}) {
  if (!reply.runs.length) reply.thinking = [];
  delete reply.rerun;
  return run(chat, reply, async signal => {
    const model = await models.load(signal, () => {
      chat.job.isLoading = true;
      progressed.send(chat);
    });
    Object.assign(chat.job, {isLoading: false, contextSize: model.contextSize});
    reply.request = {
      options: {model: model.name, ...model.sampling, ...freshSeed(model), ...settings.options(), ...overrides},
      system: settings.get("system"),
      first: chat.conversation.first,
      prefixLength: textOf(reply.runs).length,
    };
    return bodyOf(chat.conversation, reply);
  });
}

/** Leaves out older messages until the request fits, or none is left. */
export async function makeRoomAndResume(chat, reply) {
  let start = laterStart(chat.conversation);
  while (start !== null) {
    chat.conversation.first = start;
    await resume(chat, reply);
    start = reply.status === "overflow" ? laterStart(chat.conversation) : null;
  }
}

/** Of a continued reply, it repeats the last request only. */
export function rerun(chat, reply) {
  const prefix = prefixOf(reply);
  reply.rerun = {...newAnswer(), runs: prefix ? [["target", prefix]] : []};
  return run(chat, reply.rerun, async () => ({...bodyOf(chat.conversation, reply), draft_tokens: 0}));
}

/** The rerun needs a seed. But off our kernels a seed costs the prompt cache, so there it is left to the user. */
function freshSeed(model) {
  return model.roundingCaveat ? {} : {seed: crypto.getRandomValues(new Uint32Array(1))[0]};
}

const prefixOf = reply => textOf(reply.runs).slice(0, reply.request.prefixLength);

function bodyOf(conversation, reply) {
  const {options, system, first} = reply.request;
  const {prediction} = conversation.messages[reply.parent];
  const prefix = prefixOf(reply);
  const messages = asTurns(conversation, givenPath(conversation, reply.parent, first));
  if (system) messages.unshift({role: "system", content: system});
  if (prefix) messages.push({role: "assistant", content: prefix});
  return {
    ...options,
    ...(prediction && {prediction: {type: "content", content: prediction}}),
    messages,
    continue_final_message: Boolean(prefix),
    stream: true,
    stream_options: {include_usage: true},
    token_sources: true,
    lookup_history: false, // or asking the same thing twice would flatter the speed
  };
}

async function run(chat, answer, makeBody) {
  const controller = new AbortController();
  chat.job = {answer, controller, isLoading: false, contextSize: Infinity};
  answer.status = "writing";
  for (const name of ["error", "figures", "contextUsed"]) delete answer[name];
  chat.commit();
  const saving = setInterval(() => chat.save(), SAVE_EVERY_MS);
  try {
    const body = await makeBody(controller.signal);
    progressed.send(chat);
    await receive(chat, answer, api.chat(body, controller.signal));
  } catch (error) {
    if (controller.signal.aborted) answer.status = "stopped";
    else Object.assign(answer, {status: error.kind === "overflow" ? "overflow" : "failed", error: error.message});
  }
  controller.abort(); // after a fault on this side, the server would go on writing
  clearInterval(saving);
  chat.job = null;
  chat.commit();
  ended.send(chat, answer);
}

async function receive(chat, answer, chunks) {
  let tokens = 0;
  let firstAt = 0;
  let finishReason = null;
  for await (const chunk of chunks) {
    answer.model = chunk.model;
    const {delta = {}, source, drafted, accepted, finish_reason: reason} = chunk.choices[0] ?? {};
    if (delta.reasoning_content) extend(answer.thinking, source, delta.reasoning_content);
    if (delta.content) extend(answer.runs, source, delta.content);
    if (delta.content || delta.reasoning_content) {
      firstAt ||= performance.now();
      const seconds = (performance.now() - firstAt) / 1000;
      // A chunk is nearly always one token. The server's own figures replace these at the end.
      answer.figures = {tokens: tokens + 1, speed: seconds > 0.1 ? tokens / seconds : 0, drafted, accepted};
      tokens++;
    }
    finishReason ??= reason;
    if (chunk.usage) finish(chat.job, chunk, finishReason);
    else progressed.send(chat);
  }
}

function finish({answer, contextSize}, {usage, timings, lossy}, finishReason) {
  answer.figures = {
    tokens: timings.predicted_n,
    speed: timings.predicted_per_second,
    drafted: timings.draft_n,
    accepted: timings.draft_n_accepted,
    ...(lossy && {lossyRule: lossy.rule, relaxed: lossy.relaxed_tokens}),
  };
  // Thinking is not sent back.
  answer.contextUsed = usage.total_tokens - usage.completion_tokens_details.reasoning_tokens;
  const isFull = usage.total_tokens >= contextSize;
  answer.status = finishReason !== "length" ? "done" : isFull ? "full" : "limit";
}
