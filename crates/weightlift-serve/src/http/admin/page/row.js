// One model in the list: a line that can be scanned, and below it the details once it is opened.

import { modelButton, refusal } from "./actions.js";
import { setOpen } from "./cards.js";
import { details } from "./details.js";
import { button, h } from "./dom.js";
import { ago, count, phaseName, size } from "./format.js";
import { isLive } from "./status.js";

export function modelSection(card, now, isShown) {
  const { model, isOpen } = card;
  const toggle = () => setOpen(card, !isOpen);
  const onclick = (event) => event.target.closest("button") || !getSelection().isCollapsed || toggle();
  const reserved = Object.values(model.memory.reserved).reduce((sum, bytes) => sum + bytes, 0);
  const requests = [model.running && `${model.running} running`, model.queued && `${model.queued} queued`];
  const row = h(
    "div.row",
    { onclick },
    h("h2", null, button(model.name, { kind: "toggle", onclick: toggle, "aria-expanded": isOpen })),
    h("span.state", null, isLive() ? model.state : `was ${model.state}`),
    h("p.note", null, badges(model), note(model, now)),
    h("p.figures", null, [...requests, reserved && size(reserved)].filter(Boolean).join(" · ")),
    h(
      "div.buttons",
      null,
      modelButton(card, "Load", "load", !["starting", "ready"].includes(model.state)),
      modelButton(card, "Unload", "unload", !["stopped", "draining"].includes(model.state)),
    ),
  );
  // Details that have been open are only hidden, which keeps a prompt that is half typed.
  const body = card.hasBeenOpen && h("div.details", { hidden: !isOpen }, details(card, now));
  const attributes = { key: model.name, hidden: !isShown, "data-name": model.name, "data-state": model.state };
  return h("section", attributes, row, refusal(card.action), body);
}

function badges({ rollout, adapter_errors, warnings, disabled, pinned }) {
  const failedAdapters = Object.keys(adapter_errors).length;
  return [
    rollout?.error && h("span.badge.bad", null, "rollout failed"),
    rollout && !rollout.error && h("span.badge.busy", null, "rolling out"),
    failedAdapters > 0 && h("span.badge.bad", null, `${count(failedAdapters, "adapter")} failed`),
    warnings && h("span.badge.busy", null, count(warnings.length, "warning")),
    disabled && h("span.badge", null, "disabled"),
    pinned && h("span.badge", null, "pinned"),
  ];
}

/** The one thing that is most worth knowing about the model in its present state. */
function note({ state, starts, fetch, last_error, rollout, stopped, source, version }, now) {
  const start = starts.findLast((start) => !start.outcome);
  if (state === "failed" && last_error) return last_error.message;
  if (fetch) return `fetched ${size(fetch.done)} of ${size(fetch.total)}`;
  if (start) {
    const phases = start.phases.filter((span) => span.end === null).map((span) => phaseName(span.phase));
    return [...phases, `${Math.floor(start.seconds)} s`].join(", ");
  }
  if (rollout?.error) return rollout.error.message;
  if (state === "ready") return version ?? source;
  return stopped ? `${stopped.reason} · ${ago(stopped.time, now)}` : source;
}
