// Narrows the list of models by text and by state, and counts the models in each state.

import { button, h } from "./dom.js";
import { redraw } from "./schedule.js";
import { isChanging } from "./status.js";

const GROUPS = {
  All: () => true,
  Ready: (model) => model.state === "ready",
  Changing: isChanging,
  Stopped: (model) => model.state === "stopped",
  Problems: (model) =>
    model.state === "failed" || model.rollout?.error || model.warnings || Object.keys(model.adapter_errors).length,
};

let group = "All";
let words = [];

export function clearFilter() {
  [group, words] = ["All", []];
}

export function matches(model) {
  const text = [model.name, model.source, model.engine, ...model.aliases, ...model.adapters].join(" ").toLowerCase();
  return Boolean(GROUPS[group](model)) && words.every((word) => text.includes(word));
}

export function filterBar(models) {
  const oninput = (event) => {
    words = event.target.value.toLowerCase().split(/\s+/);
    redraw();
  };
  const groups = Object.entries(GROUPS).map(([name, includes]) => {
    const onclick = () => {
      group = name;
      redraw();
    };
    const number = models.filter(includes).length;
    const isUrgent = name === "Problems" && number > 0;
    const attributes = { onclick, "aria-pressed": name === group, "data-urgent": isUrgent };
    return button([`${name} `, h("b", null, `${number}`)], attributes);
  });
  const label = "Filter models";
  const input = h("input", { id: "filter", type: "search", placeholder: label, "aria-label": label, oninput });
  return h("div.filter", { role: "search" }, input, h("div.groups", null, groups));
}
