// Writes sizes, times and counts for people.

import { h } from "./dom.js";

const DATE_AND_TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const UNITS = [["day", 86_400], ["hour", 3600], ["minute", 60]];

export function size(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
  return bytes >= 2 ** 20 || bytes === 0 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${Math.ceil(bytes / 2 ** 10)} KiB`;
}

export function count(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

export function percent(part, whole) {
  return `${(100 * part) / (whole || 1)}%`;
}

export function phaseName(phase) {
  return phase.replace("_", " ");
}

export function poolName(pool) {
  return pool.replace("gpu", "GPU ");
}

// Below, a time is in seconds since 1970.

export function dateAndTime(time) {
  return DATE_AND_TIME.format(time * 1000);
}

export function timeOfDay(time) {
  return TIME.format(time * 1000);
}

/** `now` is the server's time, since the browser's clock may differ from it. */
export function ago(time, now) {
  const [unit, seconds] = UNITS.find(([, seconds]) => now - time >= seconds) ?? [];
  return unit ? `${count(Math.floor((now - time) / seconds), unit)} ago` : "just now";
}

export function timestamp(time, now) {
  return h("time", { datetime: new Date(time * 1000).toISOString() }, dateAndTime(time), ` (${ago(time, now)})`);
}
