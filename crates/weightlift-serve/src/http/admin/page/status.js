// Keeps asking the server for its state, whatever it has answered before, and knows how far to trust the last answer.

import { RequestError, request } from "./api.js";
import { events } from "./events.js";
import { redraw, repeat } from "./schedule.js";
import { hasKey, setKey } from "./session.js";

const PAUSE_MS = { changing: 400, steady: 1000, forbidden: 3000, "signed-out": 10_000 };
/** When an answer takes longer than this, what the page shows no longer counts as live. */
const STALE_AFTER_MS = 4000;
const byName = new Intl.Collator(undefined, { numeric: true }).compare;

export const status = {
  /** "connecting", "live", "stale", "signed-out" or "forbidden". */
  connection: "connecting",
  /** Why the connection is not live. */
  failure: null,
  /** The last answer, as `{ models, configError, server, received }`. It is dropped when access is lost. */
  snapshot: null,
};

export function isLive() {
  return status.connection === "live";
}

/** Seconds since the snapshot arrived, or 0 once it is stale, so that nothing seems to go on. */
export function snapshotAge() {
  return isLive() ? (performance.now() - status.snapshot.received) / 1000 : 0;
}

export function isChanging(model) {
  return model.state === "draining" || model.starts.some((start) => !start.outcome);
}

export function isAnyChanging() {
  return isLive() && status.snapshot.models.some(isChanging);
}

async function readSnapshot(response) {
  const found = { model: [], config: [], server: [] };
  for await (const { kind, data } of events(response)) found[kind]?.push(JSON.parse(data));
  // The `server` event is the last, so an answer without it is cut short or not the server's.
  if (!found.server.length) throw new SyntaxError();
  const models = found.model.sort((one, other) => byName(one.name, other.name));
  return { models, configError: found.config[0].error, server: found.server[0], received: performance.now() };
}

export function fetchSnapshot() {
  return request("api/events?follow=false", { read: readSnapshot });
}

function recordFailure({ status: code, failure }) {
  if (code === 401) {
    // Being asked for a key is no error, but the reason why the last one was dropped stays in view.
    const reason = hasKey() ? failure : status.connection === "signed-out" ? status.failure : null;
    setKey("");
    Object.assign(status, { connection: "signed-out", failure: reason, snapshot: null });
  } else if (code === 403) {
    Object.assign(status, { connection: "forbidden", failure, snapshot: null });
  } else {
    Object.assign(status, { connection: "stale", failure });
  }
}

async function poll() {
  const lateness = setTimeout(() => {
    recordFailure({ failure: { message: "it does not answer" } });
    redraw();
  }, STALE_AFTER_MS);
  try {
    const snapshot = await fetchSnapshot();
    Object.assign(status, { connection: "live", failure: null, snapshot });
  } catch (error) {
    if (!(error instanceof RequestError)) return 0;
    recordFailure(error);
    if (status.connection !== "stale") return PAUSE_MS[status.connection];
  } finally {
    clearTimeout(lateness);
  }
  return isAnyChanging() ? PAUSE_MS.changing : PAUSE_MS.steady;
}

export const refresh = repeat(poll);

export function signIn(key) {
  setKey(key);
  status.failure = null;
  refresh();
}

export function signOut() {
  setKey("");
  Object.assign(status, { connection: "signed-out", failure: null, snapshot: null });
  redraw();
  refresh();
}
