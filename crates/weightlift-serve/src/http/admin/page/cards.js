// What the page knows of each model beyond the server's view of it.

import { openChoices } from "./place.js";
import { redraw } from "./schedule.js";

/** With no more models than this, each is open at first. */
const MAX_OPEN_AT_FIRST = 3;

/** By the model's name. */
export const cards = new Map();

/** Gives each model a card, and drops the others with their logs and answers. */
export function syncCards(models) {
  const names = new Set(models.map((model) => model.name));
  for (const [name, card] of cards) {
    if (names.has(name)) continue;
    card.exchange?.controller.abort();
    cards.delete(name);
  }
  for (const model of models) {
    const isOpen = openChoices.get(model.name) ?? models.length <= MAX_OPEN_AT_FIRST;
    const card = cards.get(model.name) ?? { isOpen, hasBeenOpen: isOpen, action: {}, log: null, exchange: null };
    cards.set(model.name, Object.assign(card, { model }));
  }
}

export function setOpen(card, isOpen) {
  card.isOpen = isOpen;
  card.hasBeenOpen ||= isOpen;
  openChoices.set(card.model.name, isOpen);
  redraw();
}
