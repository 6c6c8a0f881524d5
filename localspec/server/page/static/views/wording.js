// What is said under a reply: its figures, why it ended early, and how its rerun compares.

import {textOf} from "../data/conversation.js";
import * as models from "../data/models.js";
import {count, counted} from "../dom.js";

export const isFinished = answer => ["done", "limit", "full"].includes(answer.status);

export function figuresOf(answer, isContinued) {
  if (!answer.figures) return "";
  const {tokens, speed, drafted, accepted, lossyRule, relaxed} = answer.figures;
  const parts = [counted(tokens, isContinued ? "more token" : "token")];
  if (speed) parts.push(`${speed.toFixed(1)} tokens/s`);
  if (drafted) parts.push(`${count(accepted)} of ${count(drafted)} drafted tokens accepted`);
  if (lossyRule) parts.push(`lossy (${lossyRule}): ${counted(relaxed, "token")} that the model would not have chosen`);
  const isOnlyModel = models.names.length === 1 && models.names[0] === answer.model;
  if (answer.model && models.names.length && !isOnlyModel) parts.unshift(answer.model);
  return parts.join(" · ");
}

/** For an answer that this tab is not writing. */
export function endingOf(answer) {
  const isThinking = answer.thinking.length && !answer.runs.length;
  return {
    writing: "This reply is not finished. The page was closed, or another tab is still writing it.",
    done: answer.runs.length ? "" : "The model gave no answer.",
    limit: `The reply reached its token limit${isThinking ? " while the model was still thinking" : ""}.`,
    full: "The reply was cut off, because the model's context is full.",
    stopped: "Stopped.",
    failed: answer.error ?? "The reply failed.",
    overflow: `This does not fit. ${answer.error ?? ""}`,
  }[answer.status];
}

export function verdictOf(reply) {
  const {rerun, request, figures} = reply;
  if (rerun.model !== reply.model) return {isSame: false, text: `Not comparable: ${rerun.model} wrote the rerun.`};
  const isSameThinking = request?.prefixLength || textOf(rerun.thinking) === textOf(reply.thinking);
  const isSame = Boolean(isSameThinking) && textOf(rerun.runs) === textOf(reply.runs);
  const parts = [isSame ? "Same text." : `Different wording. ${causeOfDifference(reply)}`.trim()];
  if (figures?.speed && rerun.figures?.speed) {
    parts.push(`Speculation ran at ${(figures.speed / rerun.figures.speed).toFixed(2)}× this speed.`);
  }
  return {isSame, text: parts.join(" ")};
}

function causeOfDifference({request, figures}) {
  const {seed, temperature} = request?.options ?? {};
  if (figures?.lossyRule) return "The server uses a lossy rule.";
  if (seed === undefined && temperature) return "It was sampled without a seed: set one in Settings to compare.";
  return models.chosen?.roundingCaveat ?? "";
}
