// A model's log, which is followed for as long as it is open.

import { RequestError, modelPath, request } from "./api.js";
import { cards } from "./cards.js";
import { h } from "./dom.js";
import { errorBox } from "./errors.js";
import { dateAndTime, timeOfDay } from "./format.js";
import { repeat } from "./schedule.js";
import { isLive } from "./status.js";

const MAX_LINES = 2000;
const PAUSE_MS = 1000;

/** The logs are read one after another, so that they need one connection however many are open. */
const readLogs = repeat(async () => {
  for (const card of cards.values()) {
    if (card.isOpen && card.log?.isOpen && isLive()) await readNewLines(card.model.name, card.log);
  }
  return PAUSE_MS;
});

async function readNewLines(name, log) {
  try {
    const { lines } = await request(`${modelPath(name, "logs")}?after=${log.lastSeq}`);
    Object.assign(log, { isRead: true, failure: null });
    if (!lines?.length) return;
    const hasGap = log.lastSeq > 0 && lines[0].seq !== log.lastSeq + 1;
    const gap = h("div.faint", { key: `gap ${log.lastSeq}` }, "… the server has restarted, or lines were missed");
    log.lines = [...log.lines, ...(hasGap ? [gap] : []), ...lines.map(describeLine)].slice(-MAX_LINES);
    log.lastSeq = lines.at(-1).seq;
  } catch (error) {
    if (error instanceof RequestError) log.failure = error.failure;
  }
}

function describeLine({ seq, time, level, text }) {
  const when = h("span.faint", { title: dateAndTime(time) }, `${timeOfDay(time)} `);
  return h("div", { key: seq, "data-level": level }, when, level === "warning" && "warning: ", text);
}

export function logPanel(card) {
  const ontoggle = (event) => {
    card.log ??= { lines: [], lastSeq: 0, isRead: false, failure: null };
    card.log.isOpen = event.target.open;
    readLogs();
  };
  const { lines = [], isRead, failure } = card.log ?? {};
  const placeholder = h("div.faint", null, isRead ? "Nothing has been logged yet." : "Reading…");
  // A screen reader would otherwise read out each line that arrives.
  const attributes = { role: "log", "aria-live": "off", "aria-label": `Log of ${card.model.name}`, tabindex: 0 };
  return h(
    "details.panel",
    { ontoggle },
    h("summary", null, "Log"),
    h("div.log.follows-end", attributes, lines.length ? lines : placeholder),
    failure && errorBox("The log cannot be read", failure),
  );
}
