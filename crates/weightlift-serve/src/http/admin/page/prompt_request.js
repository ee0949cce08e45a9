// Sends a prompt through the same routes that clients use, and collects the answer as it arrives.

import { RequestError, failureIn, request } from "./api.js";
import { events } from "./events.js";
import { MAX_PROMPTS, announcePrompt } from "./prompt_limit.js";
import { redraw } from "./schedule.js";

/** How many of an embedding's numbers are shown. */
const NUMBERS_SHOWN = 8;

export const KINDS = {
  Chat: {
    path: "v1/chat/completions",
    body: (text, limit) => ({ messages: [{ role: "user", content: text }], max_tokens: limit, stream: true }),
  },
  Completion: { path: "v1/completions", body: (text, limit) => ({ prompt: text, max_tokens: limit, stream: true }) },
  Embedding: { path: "v1/embeddings", body: (text) => ({ input: text }) },
};

/** Returns the exchange at once, and keeps changing it. Its `seconds` is set when it has ended. */
export function sendPrompt({ model, kind, text, limit }) {
  const exchange = { controller: new AbortController(), began: performance.now(), reasoning: "", answer: "" };
  run(exchange, KINDS[kind].path, { model, ...KINDS[kind].body(text, limit) });
  return exchange;
}

export function stopPrompt(exchange, ending) {
  exchange.ending = ending;
  exchange.controller.abort();
}

async function run(exchange, path, body) {
  const giveWay = () => stopPrompt(exchange, `stopped, since a browser can run only ${MAX_PROMPTS} prompts at once`);
  const announceEnd = announcePrompt(giveWay);
  const read = async (response) => {
    if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) {
      return addPart(exchange, await response.json());
    }
    for await (const { data } of events(response)) if (data !== "[DONE]") addPart(exchange, JSON.parse(data));
  };
  try {
    await request(path, { method: "POST", body, signal: exchange.controller.signal, read });
  } catch (error) {
    if (error instanceof RequestError) exchange.failure = error.failure;
  }
  // After an error in the stream, this hangs up on whatever the engine would still send.
  exchange.controller.abort();
  exchange.seconds = secondsSince(exchange.began);
  announceEnd();
  redraw();
}

/** `part` is one event of a stream, or a whole reply. */
function addPart(exchange, part) {
  if (part.error) throw new RequestError(failureIn(part, "the engine reported an error"));
  const choice = part.choices?.[0];
  const message = choice?.delta ?? choice?.message;
  exchange.reasoning += message?.reasoning_content ?? message?.reasoning ?? "";
  exchange.answer += message?.content ?? choice?.text ?? "";
  if (exchange.reasoning || exchange.answer) exchange.firstTokenSeconds ??= secondsSince(exchange.began);
  if (choice?.finish_reason === "length") exchange.ending = "cut off at the limit of tokens";
  const numbers = part.data?.[0]?.embedding;
  if (Array.isArray(numbers)) {
    const shown = numbers.slice(0, NUMBERS_SHOWN).map((number) => Number(number).toPrecision(4));
    if (numbers.length > shown.length) shown.push("…");
    exchange.answer = `${numbers.length} dimensions: ${shown.join(", ")}`;
  }
  redraw();
}

function secondsSince(time) {
  return (performance.now() - time) / 1000;
}
