// The buttons that change something on the server, and what is shown when one is refused.

import { RequestError, modelPath, request } from "./api.js";
import { button, h } from "./dom.js";
import { errorBox } from "./errors.js";
import { redraw } from "./schedule.js";
import { isLive, refresh } from "./status.js";

/** `action` is an object of the caller's, which holds the state of the last action on one thing. */
async function send(action, label, path) {
  Object.assign(action, { label, isPending: true, error: null, endedAt: null });
  redraw();
  try {
    await request(`${path}?wait=false`, { method: "POST" });
  } catch (error) {
    if (error instanceof RequestError) action.error = error;
  }
  Object.assign(action, { isPending: false, endedAt: Date.now() / 1000 });
  redraw();
  refresh();
}

/** It cannot be used while the server is out of reach, where a click might be carried out much later. */
export function actionButton(action, label, path, { applies = true, ...attributes } = {}) {
  const isUsable = applies && isLive() && !action.isPending;
  return button(label, { isUsable, onclick: () => send(action, label, path), ...attributes });
}

export function modelButton({ action, model }, label, route, applies = true) {
  const attributes = { applies, "aria-label": `${label} ${model.name}` };
  return actionButton(action, label, modelPath(model.name, route), attributes);
}

export function refusal(action) {
  if (!action.error) return null;
  const { failure, status } = action.error;
  const hint = "it may still have reached the server, so look at the state before you try again";
  const box = status
    ? errorBox(`${action.label} was refused`, failure)
    : errorBox(`${action.label} got no answer`, { ...failure, hint });
  const dismiss = (event) => {
    event.target.closest("section, #page").querySelector("button").focus();
    action.error = action.endedAt = null;
    redraw();
  };
  return h("div.refusal", { role: "alert" }, box, button("Dismiss", { onclick: dismiss }));
}
