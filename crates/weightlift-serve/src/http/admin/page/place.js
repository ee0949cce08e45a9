// Remembers which models are open and how far the page is scrolled, through a reload or a change of the key.

import { storage } from "./storage.js";

const saved = JSON.parse(storage?.getItem("place") ?? "{}");
/** Whether the user has opened or closed a model, by its name. */
export const openChoices = new Map(saved.open);
let scroll = saved.scroll ?? 0;
let isListShown = false;

/** Runs `draw`, after which the page has the list of models if `showsList`. */
export function keepingScroll(showsList, draw) {
  if (isListShown && !showsList) scroll = scrollY;
  draw();
  if (showsList && !isListShown) scrollTo(0, scroll);
  isListShown = showsList;
}

export function forgetPlace() {
  openChoices.clear();
  [scroll, isListShown] = [0, false];
  storage?.removeItem("place");
}

// The browser would scroll before the models have arrived.
history.scrollRestoration = "manual";
addEventListener("pagehide", () => {
  storage?.setItem("place", JSON.stringify({ open: [...openChoices], scroll: isListShown ? scrollY : scroll }));
});
