// The buttons that change something on the server, and what is shown when one is refused.

import { RequestError, modelPath, request } from "./api.js";
import { button, h } from "./dom.js";
import { errorBox } from "./errors.js";
import { redraw } from "./schedule.js";
import { fetchSnapshot, isLive, refresh } from "./status.js";

/** `action` is an object of the caller's, which holds the state of the last action on one thing. */
async function send(action, label, path) {
  Object.assign(action, { label, isPending: true, isSent: false, error: null, endedAt: null });
  redraw();
  try {
    // A server that has just frozen would carry the action out when it thaws, however late. So it must answer first.
    await fetchSnapshot();
    action.isSent = true;
    await request(`${path}?wait=false`, { method: "POST" });
  } catch (error) {
    if (error instanceof RequestError) action.error = error;
  }
  Object.assign(action, { isPending: false, endedAt: Date.now() / 1000 });
  redraw();
  refresh();
}

export function actionButton(action, label, path, { applies = true, ...attributes } = {}) {
  const isUsable = applies && isLive() && !action.isPending;
  const isBusy = Boolean(action.isPending) && action.label === label;
  return button(label, { isUsable, onclick: () => send(action, label, path), "aria-busy": isBusy, ...attributes });
}

export function modelButton({ action, model }, label, route, applies = true) {
  const attributes = { applies, "aria-label": `${label} ${model.name}` };
  return actionButton(action, label, modelPath(model.name, route), attributes);
}

export function refusal(action) {
  if (!action.error) return null;
  const dismiss = (event) => {
    event.target.closest("section, #page").querySelector("button").focus();
    action.error = action.endedAt = null;
    redraw();
  };
  return h("div.refusal", { role: "alert" }, failureBox(action), button("Dismiss", { onclick: dismiss }));
}

function failureBox({ label, isSent, error: { failure, status } }) {
  if (!isSent) return errorBox(`${label} was not sent`, failure);
  if (status) return errorBox(`${label} was refused`, failure);
  const hint = "it may still have reached the server, so look at the state before you try again";
  return errorBox(`${label} got no answer`, { ...failure, hint });
}
