"use strict";
const element = id => document.getElementById(id);
const log = element("log");
let messages = [];
let running = null;

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {className, textContent: text}));
}

async function call(path, options = {}) {
  const key = element("key").value;
  const response = await fetch(path, {...options, headers: key ? {Authorization: `Bearer ${key}`} : {}});
  if (response.status === 401) {
    element("key-label").hidden = false;
    throw new Error("Enter the server's API key below.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function setRunning(controller) {
  running = controller;
  element("send").textContent = controller ? "Stop" : "Send";
  for (const button of document.querySelectorAll(".rerun, #clear")) button.disabled = Boolean(controller);
}

function summary({timings, lossy}, label) {
  const parts = [label, `${timings.predicted_n} tokens`, `${timings.predicted_per_second.toFixed(1)} tokens/s`];
  if (timings.draft_n) parts.push(`${timings.draft_n_accepted} of ${timings.draft_n} draft tokens accepted`);
  if (lossy) parts.push(`lossy (${lossy.rule}): ${lossy.relaxed_tokens} tokens were not the model's choice`);
  return parts.join(" · ");
}

// Streams one reply into a new column. Its `speed` stays unset if it did not finish.
async function answer(parent, body, label) {
  const column = add(parent, "div", "answer");
  const text = add(column, "div", "text");
  const figures = add(column, "div", "figures", `${label} · reading the prompt`);
  const result = {text: "", column, figures};
  let pieces = 0, firstAt = 0;
  log.scrollTop = log.scrollHeight;
  setRunning(new AbortController());
  try {
    const request = {method: "POST", body: JSON.stringify(body), signal: running.signal};
    for await (const chunk of chunksOf(await call("v1/chat/completions", request))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const {delta, source, drafted, accepted} = chunk.choices[0];
      const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
      if (delta.content || delta.reasoning_content) {
        add(text, "span", delta.content ? source : `${source} thinking`, delta.content || delta.reasoning_content);
        result.text += delta.content || "";
        firstAt ||= performance.now();
        const seconds = (performance.now() - firstAt) / 1000;
        const timings = {predicted_n: ++pieces, predicted_per_second: seconds > 0.1 ? (pieces - 1) / seconds : 0};
        figures.textContent = summary({timings: {...timings, draft_n: drafted, draft_n_accepted: accepted}}, label);
      }
      if (chunk.timings) {
        figures.textContent = summary(chunk, label);
        result.speed = chunk.timings.predicted_per_second;
      }
      if (wasAtEnd) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (error.name === "AbortError") figures.textContent += " · stopped";
    else figures.replaceChildren(add(figures, "span", "error", error.message));
  }
  setRunning(null);
  return result;
}

function offerRerun(answers, body, first) {
  const button = add(first.column, "button", "rerun", "Rerun without speculation");
  button.onclick = async () => {
    button.remove();
    const plain = await answer(answers, {...body, draft_tokens: 0}, "Plain");
    if (!plain.speed) return;
    const verdict = plain.text === first.text ? "Same text" : "Different wording";
    add(plain.column, "strong", "verdict", `${verdict}. Speculation ran at ${(first.speed / plain.speed).toFixed(2)}× this speed.`);
    plain.column.scrollIntoView({block: "end"});
  };
}

async function ask(question) {
  element("hint")?.remove();
  add(log, "div", "question", question);
  const asked = [...messages, {role: "user", content: question}];
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  // Without lookup history, asking the same thing twice does not flatter the speed.
  const body = {messages: asked, seed, stream: true, token_sources: true, lookup_history: false};
  if (element("temperature").value) body.temperature = Number(element("temperature").value);
  if (element("prediction").value) body.prediction = {type: "content", content: element("prediction").value};
  const answers = add(log, "div", "answers");
  const reply = await answer(answers, body, "Speculative");
  if (reply.text) messages = [...asked, {role: "assistant", content: reply.text}];
  else element("message").value ||= question;
  if (reply.speed) offerRerun(answers, body, reply);
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 120) log.scrollTop = log.scrollHeight;
}

async function describe() {
  try {
    const props = await (await call("props")).json();
    element("model").textContent = [props.model_alias, props.draft_model].filter(Boolean).join(" + ");
    element("temperature").value ||= props.default_generation_settings.params.temperature;
  } catch (error) {
    element("model").textContent = error.message;
  }
}

element("form").onsubmit = event => {
  event.preventDefault();
  if (running) return running.abort();
  const question = element("message").value.trim();
  element("message").value = "";
  if (question) ask(question);
};
element("message").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) element("form").requestSubmit();
};
element("clear").onclick = () => {
  messages = [];
  log.replaceChildren();
};
element("key").onchange = describe;
describe();
