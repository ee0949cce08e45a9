// Asks for the admin key, says why access is denied, and signs out.

import { button, h } from "./dom.js";
import { errorBox } from "./errors.js";
import { forgetPlace } from "./place.js";
import { hasKey } from "./session.js";
import { signIn, signOut, status } from "./status.js";

// Each tab has its own copy of the key, and signing out must leave none.
const signOuts = new BroadcastChannel("weightlift sign-out");
signOuts.onmessage = signOutHere;

function signOutHere() {
  forgetPlace();
  signOut();
}

function signOutEverywhere() {
  signOuts.postMessage(null);
  signOutHere();
}

export function signOutButton() {
  return hasKey() && button("Sign out", { onclick: signOutEverywhere });
}

export function signInForm() {
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.querySelector("input").value.trim());
    event.target.reset();
  };
  const input = h("input", { type: "password", autocomplete: "current-password", required: true });
  const form = h("form", { id: "login", onsubmit }, h("label", null, "Admin key", input), h("button", null, "Sign in"));
  return status.connection === "signed-out" && form;
}

export function denial() {
  const { connection, failure } = status;
  if (!failure || connection === "stale") return null;
  // The server's hint for a wrong key is about a header, which is of no use to someone who has a form.
  const hint = "enter the server's `admin_key`, or the value of its WEIGHTLIFT_ADMIN_KEY";
  const shown = connection === "signed-out" ? { ...failure, hint } : failure;
  return h("div", { role: "alert" }, errorBox("No access", shown));
}
