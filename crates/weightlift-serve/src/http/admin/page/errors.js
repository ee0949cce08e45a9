// Shows an error: what happened, what to do, and the engine's lines that led to it.

import { h } from "./dom.js";
import { phaseName } from "./format.js";

/** `when` is a timestamp. `isPast` says that the error no longer has any effect. */
export function errorBox(title, { code, phase, message, hint, evidence }, { when, isPast = false } = {}) {
  const heading = `${title}${code ? `, ${code}` : ""}${phase ? ` during ${phaseName(phase)}` : ""}: `;
  const lines = evidence?.join("\n");
  return h(
    "div.error",
    { "data-past": isPast },
    h("p", null, h("b", null, heading), message),
    hint && h("p", null, `Hint: ${hint}`),
    when && h("p.faint", null, when),
    lines && h("details", null, h("summary", null, "The engine's log"), h("pre", { tabindex: 0 }, lines)),
  );
}
