// All that is known of one model.

import { modelButton } from "./actions.js";
import { h } from "./dom.js";
import { errorBox } from "./errors.js";
import { percent, poolName, size, timestamp } from "./format.js";
import { logPanel } from "./log.js";
import { promptPanel } from "./prompt.js";
import { timelines } from "./timeline.js";

export function details(card, now) {
  const { model } = card;
  const adapterErrors = Object.entries(model.adapter_errors);
  return [
    h("dl", null, facts(model, now)),
    (model.warnings ?? []).map((text) => h("p.warning", null, h("b", null, "Warning: "), text)),
    model.rollout && rollout(card, now),
    adapterErrors.map(([name, error]) => h("div", { key: name }, errorBox(`The adapter ${name} failed`, error))),
    model.last_error && lastError(model, now),
    model.fetch && fetchProgress(model.fetch),
    timelines(model.starts),
    promptPanel(card),
    logPanel(card),
    disabling(card),
  ];
}

function facts(model, now) {
  const { memory, standby, stopped } = model;
  const pools = Object.entries(memory.reserved).map(([pool, reserved]) => {
    const used = pool in memory.used ? `${size(memory.used[pool])} used, ` : "";
    return [`Memory on ${poolName(pool)}`, `${used}${size(reserved)} reserved`];
  });
  const rows = [
    ["Source", model.source],
    [model.state === "ready" ? "Live version" : "Last version", model.version],
    ["Engine", model.engine ?? "not chosen yet"],
    ["Requests", `${model.running} running, ${model.queued} queued`],
    ...pools,
    ["Standby", standby && standby.state + (standby.memory ? `, ${size(standby.memory)}` : "")],
    ["Aliases", model.aliases.join(", ")],
    ["Adapters", model.adapters.join(", ")],
    ["Pinned", model.pinned && "never stopped to make room"],
    ["Stopped", stopped && [timestamp(stopped.time, now), `, because ${stopped.reason}`]],
  ];
  return rows.map(([name, value]) => value && h("div", { key: name }, h("dt", null, name), h("dd", null, value)));
}

function rollout(card, now) {
  const { state, source, version, error, error_time } = card.model.rollout;
  const target = version ? `${source} (${version})` : source;
  if (error) {
    const isServing = card.model.state === "ready";
    const outcome = [`The new version is ${target}.`, isServing && " The old one still serves."];
    const box = errorBox("The rollout failed", error, { when: timestamp(error_time, now) });
    const retry = h("p.control", null, modelButton(card, "Retry", "load"), h("span", null, outcome));
    return h("div.rollout", null, box, retry);
  }
  const meanwhile =
    state === "swapping"
      ? "Both versions do not fit in memory, so requests wait for the new one."
      : "The old version serves until the new one has made a token.";
  return h("div.rollout", null, h("p.warning", null, h("b", null, `Rolling out ${target}. `), meanwhile));
}

function lastError({ state, last_error, last_error_time }, now) {
  const when = last_error_time && timestamp(last_error_time, now);
  return errorBox("Last error", last_error, { when, isPast: state !== "failed" });
}

function fetchProgress({ done, total }) {
  const text = `${size(done)} of ${size(total)}`;
  const range = { "aria-valuenow": done, "aria-valuemax": total, "aria-valuetext": text };
  const bar = h("span.reserved", { style: { width: percent(done, total) } });
  const meter = h("div.meter", { role: "progressbar", "aria-label": "Weights fetched", ...range }, bar);
  return h("div.fetching", null, h("p.faint", null, `Fetched ${text}`), meter);
}

function disabling(card) {
  const { disabled } = card.model;
  const control = disabled ? modelButton(card, "Enable", "enable") : modelButton(card, "Disable", "disable");
  const effect = disabled ? "Its requests are refused for now." : "Stops it, and keeps requests from starting it.";
  return h("p.control", null, control, h("span", null, effect));
}
