// What concerns the whole server: the connection to it, and its config.

import { actionButton, refusal } from "./actions.js";
import { h } from "./dom.js";
import { errorBox } from "./errors.js";
import { dateAndTime, timeOfDay } from "./format.js";
import { denial, signOutButton } from "./sign_in.js";
import { status } from "./status.js";

const CONNECTION_TEXT = { stale: "out of reach", "signed-out": "not signed in", forbidden: "not allowed" };
const reload = {};

export function header() {
  const { connection, snapshot } = status;
  const outcome = reload.error ? "reload failed" : "reloaded";
  return h(
    "header",
    null,
    h("h1", null, "weightlift"),
    h("p", { id: "link", role: "status" }, CONNECTION_TEXT[connection] ?? connection),
    snapshot && reload.endedAt && h("p.faint", null, `${outcome} at ${timeOfDay(reload.endedAt)}`),
    snapshot && actionButton(reload, "Reload config", "api/reload"),
    signOutButton(),
  );
}

export function problems() {
  const { snapshot } = status;
  return h(
    "div",
    { id: "problem" },
    denial(),
    snapshot?.configError && h("div", { role: "alert" }, errorBox("Not reloaded", snapshot.configError)),
    // A bad config is shown above, and only for as long as it stays bad.
    snapshot && reload.error?.status !== 422 && refusal(reload),
  );
}

/** It lies over the page, so that it is seen at any scroll position and moves nothing. */
export function staleBanner() {
  const { connection, failure, snapshot } = status;
  if (connection !== "stale") return null;
  const since = snapshot && ` This is the state of ${dateAndTime(snapshot.server.time)}.`;
  const title = h("b", null, "The server is out of reach: ");
  return h("p", { id: "stale", role: "alert" }, title, failure.message, ".", since, " Trying again.");
}
