// Sends requests to the server, and gives every way in which one can fail the form of the server's own errors.
//
// A browser has only six connections to a server for all its tabs, and queues any request beyond them. So the page
// polls, and asks the server not to wait for an action's end. Only a prompt holds a connection.

import { authorization, sessionSignal } from "./session.js";

const TIMEOUT_MS = 10_000;

/** `failure` has a `message`, and may have the other fields of the server's errors. `status` is unset with no reply. */
export class RequestError extends Error {
  constructor(failure, status) {
    super(failure.message);
    Object.assign(this, { failure, status });
  }
}

/** Reads the error in a reply or an event, which may be the manager's, an engine's or a proxy's. */
export function failureIn(body, fallback) {
  const error = body?.error ?? body;
  const text = (value) => (typeof value === "string" && value) || undefined;
  return {
    code: text(error?.code),
    message: text(error?.message) ?? text(error?.detail) ?? text(error) ?? fallback,
    hint: text(error?.hint),
    phase: text(error?.phase),
    evidence: Array.isArray(error?.evidence) ? error.evidence : undefined,
  };
}

/**
 * Sends a request, and returns what `read` makes of a successful reply.
 *
 * It throws an "AbortError" if `signal` aborts or the key changes, and otherwise only a `RequestError`.
 */
export async function request(path, { method = "GET", body, signal, read = (response) => response.json() } = {}) {
  const cancelled = AbortSignal.any([sessionSignal(), signal ?? AbortSignal.timeout(TIMEOUT_MS)]);
  const headers = { ...authorization(), ...(body && { "Content-Type": "application/json" }) };
  const options = { method, headers, body: body && JSON.stringify(body), signal: cancelled, cache: "no-store" };
  try {
    const response = await fetch(path, options);
    const reply = await (response.ok ? read(response) : response.json().catch(() => null));
    // A reply that had already arrived when the user signed out must not be shown.
    cancelled.throwIfAborted();
    if (response.ok) return reply;
    throw new RequestError(failureIn(reply, `the reply has the status ${response.status}`), response.status);
  } catch (error) {
    if (error instanceof RequestError) throw error;
    if (cancelled.reason?.name === "AbortError") throw cancelled.reason;
    if (cancelled.aborted) throw new RequestError({ message: `there was no answer in ${TIMEOUT_MS / 1000} s` });
    const message = error instanceof SyntaxError ? "the reply cannot be understood" : "the connection failed";
    throw new RequestError({ message });
  }
}

export function modelPath(name, route) {
  return `api/models/${encodeURIComponent(name)}/${route}`;
}
