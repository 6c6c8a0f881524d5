// Calls the server. Paths are relative, so the page also works under a proxy's prefix.

import {Signal} from "./signal.js";
import {read, write} from "./web-storage.js";

const UNREACHABLE = "The server cannot be reached. Check that localspec serve is running.";
const BROKEN = "The connection to the server broke during the reply. Check that localspec serve is still running.";

export const keyRefused = new Signal();
let key = String(read("sessionStorage", "key").key ?? read("localStorage", "key").key ?? "");

export class ServerError extends Error {
  /** `kind` is "key", "overflow" or "other". */
  constructor(message, kind = "other") {
    super(message);
    this.kind = kind;
  }
}

export function useKey(text, isRemembered) {
  key = text;
  write("sessionStorage", "key", {key});
  write("localStorage", "key", isRemembered ? {key} : null);
}

export async function get(path, signal) {
  const response = await call(path, {signal});
  return response.json().catch(() => {
    throw new ServerError(`The answer to ${path} is not localspec's. Check any proxy in front of the server.`);
  });
}

/** Yields the chunks of a chat completion, and throws unless the stream is whole. */
export async function* chat(body, signal) {
  const response = await call("v1/chat/completions", {method: "POST", body: JSON.stringify(body), signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw new ServerError(BROKEN);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ServerError(chunk.error.message);
      yield chunk;
    }
  }
}

async function call(path, options) {
  // A header is bytes, and the server compares those of UTF-8.
  const headers = key ? {Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`} : {};
  const response = await fetch(path, {...options, headers}).catch(() => {
    throw new ServerError(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const problem = key ? "That API key is wrong." : "This server needs an API key.";
    keyRefused.send(problem);
    throw new ServerError(problem, "key");
  }
  const error = (await response.json().catch(() => null))?.error;
  const overflows = error?.code === "context_length_exceeded" || response.status === 413;
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw new ServerError(message, overflows ? "overflow" : "other");
}
