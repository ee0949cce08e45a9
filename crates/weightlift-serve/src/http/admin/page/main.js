// Puts the page together. Each redraw describes all of it afresh from the state, and `patch` changes what differs.

import { cards, syncCards } from "./cards.js";
import { h, patch } from "./dom.js";
import { clearFilter, filterBar, matches } from "./filter.js";
import { header, problems, staleBanner } from "./header.js";
import { KEYS_HELP, focusedModel, keepingFocus } from "./keyboard.js";
import { memoryPools } from "./memory.js";
import { keepingScroll } from "./place.js";
import { modelSection } from "./row.js";
import { drawWith, redraw } from "./schedule.js";
import { signInForm } from "./sign_in.js";
import { isAnyChanging, status } from "./status.js";

/** How often the timeline of a start grows between two answers of the server. */
const ANIMATION_MS = 200;
/** A box that is scrolled to within this many pixels of its end counts as being at the end. */
const END_SLACK = 4;

function overview(snapshot) {
  const { models, server } = snapshot;
  // A model that is being worked on stays, even when its new state no longer passes the filter.
  const isShown = (model) => matches(model) || model.name === focusedModel();
  const sections = models.map((model) => modelSection(cards.get(model.name), server.time, isShown(model)));
  const emptiness = models.length ? "No model matches the filter." : "The config has no models.";
  return [
    memoryPools(snapshot),
    filterBar(models),
    h("div", { id: "models" }, sections, !models.some(isShown) && h("p.empty", null, emptiness)),
    h("p.keys.faint", null, KEYS_HELP),
  ];
}

/** Runs `draw`, and keeps each log and answer at its end unless the user has scrolled back in it. */
function followingEnds(draw) {
  const boxes = () => [...document.querySelectorAll("details[open] > .follows-end")];
  const scrolledBack = boxes().filter((box) => box.scrollHeight - box.scrollTop - box.clientHeight > END_SLACK);
  draw();
  for (const box of boxes()) if (!scrolledBack.includes(box)) box.scrollTop = box.scrollHeight;
}

drawWith(() => {
  const { connection, snapshot } = status;
  syncCards(snapshot?.models ?? []);
  if (!snapshot) clearFilter();
  const page = [header(), h("main", null, problems(), signInForm(), snapshot && overview(snapshot)), staleBanner()];
  const draw = () => patch(document.getElementById("page"), page);
  document.body.dataset.connection = connection;
  keepingScroll(Boolean(snapshot), () => keepingFocus(() => followingEnds(draw)));
});

setInterval(() => isAnyChanging() && redraw(), ANIMATION_MS);
