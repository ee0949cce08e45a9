// Moves the focus through the list of models, so that reaching the twentieth does not take sixty presses of Tab.

const toggles = () => [...document.querySelectorAll("section:not([hidden]) .toggle")];

export const KEYS_HELP = "Keys: / filters, ↑ and ↓ move between models, Enter opens one, Esc returns to it.";

/** Returns the element that a key sends the focus to, if any. */
function destination({ key, target }) {
  if (target.id === "filter") return ["ArrowDown", "Enter"].includes(key) ? toggles()[0] : null;
  const toggle = target.closest("section")?.querySelector(".toggle");
  if (key === "Escape") return toggle;
  if (target.matches("input, textarea, select")) return null;
  if (key === "/") return document.getElementById("filter");
  // Elsewhere the arrows scroll, as in a log.
  if (!target.closest(".row")) return null;
  const all = toggles();
  const at = all.indexOf(toggle);
  const above = all[at - 1] ?? document.getElementById("filter");
  return { ArrowDown: all[at + 1], ArrowUp: above, Home: all[0], End: all.at(-1) }[key];
}

document.addEventListener("keydown", (event) => {
  const element = !(event.ctrlKey || event.metaKey || event.altKey || event.isComposing) && destination(event);
  if (!element) return;
  event.preventDefault();
  element.focus();
});

/** The name of the model that has the focus. */
export function focusedModel() {
  return document.activeElement?.closest("section")?.dataset.name;
}

/** Runs `draw`. If that removes what had the focus, the focus goes to the nearest model, and not back to the top. */
export function keepingFocus(draw) {
  const focused = document.activeElement;
  const hadForm = document.getElementById("login");
  const toggle = focused?.closest("section")?.querySelector(".toggle");
  const at = toggle && toggles().indexOf(toggle);
  draw();
  if (!hadForm) document.querySelector("#login input")?.focus();
  if (!toggle || focused.isConnected) return;
  (toggle.isConnected ? toggle : (toggles()[at] ?? toggles().at(-1)))?.focus({ preventScroll: true });
}
