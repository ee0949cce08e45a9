// Draws the phases of a model's starts. All share one scale, so that they can be compared.

import { h } from "./dom.js";
import { dateAndTime, percent, phaseName } from "./format.js";
import { snapshotAge } from "./status.js";

/** The older starts are folded away. */
const STARTS_SHOWN = 2;
const COMPILE_CACHE = {
  local: ", compiled earlier",
  shared: ", compiled on another machine",
  miss: ", with no compile cache",
};

export function timelines(starts) {
  const seconds = (start) => start.seconds + (start.outcome ? 0 : snapshotAge());
  const scale = Math.max(...starts.map(seconds));
  const drawn = starts.map((start) => timeline(start, seconds(start), scale)).reverse();
  const earlier = drawn.splice(STARTS_SHOWN);
  const folded = earlier.length > 0 && h("details", null, h("summary", null, "Earlier starts"), earlier);
  return starts.length > 0 && h("div.starts", null, drawn, folded);
}

function timeline(start, seconds, scale) {
  const outcome = start.outcome ? `${start.outcome} after` : "starting for";
  const caption = [
    `${dateAndTime(start.began)}: `,
    `${outcome} ${seconds.toFixed(2)} s`,
    start.standby && ", from a standby",
    COMPILE_CACHE[start.compile_cache],
    start.weight_swap && ", by a weight swap",
    start.previous_version && `, with ${start.version} in place of ${start.previous_version}`,
  ];
  const rows = start.phases.map((span) => {
    const length = (span.end ?? seconds) - span.start;
    const style = { left: percent(span.start, scale), width: percent(length, scale) };
    const track = h("div.track", null, h("div.bar", { "data-phase": span.phase, style }));
    const name = h("span", null, phaseName(span.phase));
    return h("div.phase", null, name, track, h("span.faint", null, `${length.toFixed(2)} s`));
  });
  return h("div.start", { key: start.began }, h("p.faint", null, caption), rows);
}
