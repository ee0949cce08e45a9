// Holds the admin key, for as long as the tab is open.

import { storage } from "./storage.js";

let key = storage?.getItem("key") ?? "";
let requests = new AbortController();

export function hasKey() {
  return key !== "";
}

/** Takes a key, or with "" forgets it. Every request that was made with the one before is cancelled. */
export function setKey(newKey) {
  key = newKey;
  if (key) storage?.setItem("key", key);
  else storage?.removeItem("key");
  requests.abort();
  requests = new AbortController();
}

/** Aborts when the key changes. */
export function sessionSignal() {
  return requests.signal;
}

export function authorization() {
  // A header can hold only bytes, so the key is sent as UTF-8.
  const bytes = Array.from(new TextEncoder().encode(key), (byte) => String.fromCharCode(byte)).join("");
  return key ? { Authorization: `Bearer ${bytes}` } : {};
}
