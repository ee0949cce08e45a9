// The box in which a model can be tried.

import { button, h } from "./dom.js";
import { errorBox } from "./errors.js";
import { KINDS, sendPrompt, stopPrompt } from "./prompt_request.js";
import { redraw } from "./schedule.js";
import { isLive } from "./status.js";

const DEFAULT_MAX_TOKENS = 256;

export function promptPanel(card) {
  const { model, exchange } = card;
  const isRunning = () => Boolean(card.exchange) && card.exchange.seconds === undefined;
  const onsubmit = (event) => {
    event.preventDefault();
    if (isRunning() || !isLive()) return;
    const { adapter, kind, text, limit } = Object.fromEntries(new FormData(event.target));
    card.exchange = sendPrompt({ model: adapter || model.name, kind, text, limit: Number(limit) });
    redraw();
  };
  const option = (value, text = value) => h("option", { key: value, value }, text);
  const adapters = [option("", "none"), ...model.adapters.map((name) => option(name))];
  const limit = h("input", { name: "limit", type: "number", min: 1, value: DEFAULT_MAX_TOKENS, required: true });
  const label = `Prompt for ${model.name}`;
  const placeholder = model.state === "stopped" && !model.disabled ? "A prompt starts the model" : "A prompt";
  const form = h(
    "form",
    { onsubmit },
    h("textarea", { name: "text", rows: 2, required: true, "aria-label": label, placeholder, onkeydown: sendOnEnter }),
    h(
      "div.control",
      null,
      button("Send", { isUsable: isLive() && !isRunning(), onclick: (event) => event.target.form.requestSubmit() }),
      button("Stop", { isUsable: isRunning(), onclick: () => stopPrompt(exchange, "stopped") }),
      h("label", null, "As", h("select", { name: "kind" }, Object.keys(KINDS).map((kind) => option(kind)))),
      model.adapters.length > 0 && h("label", null, "Adapter", h("select", { name: "adapter" }, adapters)),
      h("label", null, "Max tokens", limit),
    ),
  );
  return h("details.panel", null, h("summary", null, "Try it"), form, exchange && outcome(exchange, model));
}

function sendOnEnter(event) {
  // While text is being composed, Enter belongs to the input method.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

function outcome(exchange, model) {
  const { reasoning, answer, failure } = exchange;
  const attributes = { role: "group", "aria-label": `Answer of ${model.name}`, tabindex: 0 };
  const text = [reasoning && h("p.reasoning", null, reasoning), h("p", { dir: "auto" }, answer)];
  return [
    (reasoning || answer) && h("div.answer.follows-end", attributes, text),
    failure && h("div", { role: "alert" }, errorBox("The request failed", failure)),
    h("p.timing.faint", { "aria-live": "polite" }, !failure && progress(exchange, model)),
  ];
}

function progress({ firstTokenSeconds, seconds, ending, reasoning, answer }, model) {
  const firstToken = firstTokenSeconds !== undefined && `first token after ${firstTokenSeconds.toFixed(2)} s`;
  if (seconds === undefined) {
    return firstToken || (model.state === "ready" ? "waiting for the answer" : "waiting for the model to start");
  }
  const end = ending ?? (reasoning || answer ? "done" : "done, with an empty answer");
  return [end, firstToken, `${seconds.toFixed(2)} s in all`].filter(Boolean).join(" · ");
}
