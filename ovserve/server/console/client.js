// Calls the server. Paths are relative, so the page also works under a proxy's prefix.

import { askForKey, keyHeaders } from "./key.js";

const POLL_TIMEOUT_MS = 10_000;

export async function get(path) {
  return send(path, () => ({ signal: AbortSignal.timeout(POLL_TIMEOUT_MS) }));
}

/** Yields the chunks of a chat completion, and throws unless it reaches its end. */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({
    ...request,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await send("v1/chat/completions", () => ({ method: "POST", body, signal }));
  for await (const line of lines(response.body)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection broke before the answer was complete.");
}

/** `options` is called for each attempt, so that time spent on typing a key does not count. */
async function send(path, options) {
  for (;;) {
    const headers = { "Content-Type": "application/json", ...keyHeaders() };
    const response = await fetch(path, { ...options(), headers, cache: "no-store" }).catch(() => {
      throw new Error("The server does not answer.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
    }
    await askForKey();
  }
}

/** Ends early if the connection breaks. */
async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = value.split("\n");
    whole[0] = unfinished + whole[0];
    unfinished = whole.pop();
    yield* whole;
  }
}
