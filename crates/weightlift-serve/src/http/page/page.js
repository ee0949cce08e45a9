"use strict";

// Whatever the server says goes into text nodes, and never into markup.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

const byId = (id) => document.getElementById(id);
const cards = new Map();
let key = sessionStorage.getItem("key");
let signedIn = () => {};

function call(path, method = "GET") {
  // A header can hold only bytes, so the key is sent as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  return fetch(path, { method, headers: key ? { Authorization: `Bearer ${bytes}` } : {} });
}

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

function errorBox(error, title) {
  const where = error.phase ? ` during ${error.phase.replace("_", " ")}` : "";
  const box = make("div", "error", make("p", "", make("b", "", `${title}${error.code}${where}: `), error.message));
  box.append(make("p", "", `Hint: ${error.hint}`));
  if (error.evidence) {
    box.append(make("details", "", make("summary", "", "The engine's log"), make("pre", "", error.evidence.join("\n"))));
  }
  return box;
}

function timeline(start, seconds, scale) {
  const when = new Date(start.began * 1000).toLocaleTimeString();
  const how = start.standby ? ", from a standby" : "";
  const caption = `${when}: ${start.outcome ?? "starting"} after ${seconds.toFixed(2)} s${how}`;
  const rows = start.phases.map((span) => {
    const [bar, length] = [make("div", `bar ${span.phase}`), (span.end ?? seconds) - span.start];
    bar.style.left = `${(100 * span.start) / scale}%`;
    bar.style.width = `${(100 * length) / scale}%`;
    const name = make("span", "", span.phase.replace("_", " "));
    return make("div", "phase", name, make("div", "track", bar), make("span", "seconds", `${length.toFixed(2)} s`));
  });
  return make("div", "start", make("p", "caption", caption), ...rows);
}

// A model's starts share one scale, so that they can be compared.
function drawStarts({ element, model, received }) {
  const seconds = (start) => start.seconds + (start.outcome ? 0 : (performance.now() - received) / 1000);
  const scale = Math.max(0.001, ...model.starts.map(seconds));
  const drawn = model.starts.map((start) => timeline(start, seconds(start), scale)).reverse();
  const box = element.querySelector(".starts");
  const earlier = make("details", "", make("summary", "", "Earlier starts"), ...drawn.slice(2));
  earlier.open = box.querySelector("details")?.open ?? false;
  box.replaceChildren(...drawn.slice(0, 2), ...(drawn.length > 2 ? [earlier] : []));
}

function facts({ engine, running, queued, memory, standby, adapters }) {
  const rows = [["Engine", engine ?? "not chosen yet"], ["Requests", `${running} running, ${queued} queued`]];
  for (const [device, reserved] of Object.entries(memory.reserved)) {
    const used = device in memory.used ? `${size(memory.used[device])} used, ` : "";
    rows.push([`Memory on ${device}`, `${used}${size(reserved)} reserved`]);
  }
  if (standby) rows.push(["Standby", standby.state + (standby.memory ? `, ${size(standby.memory)}` : "")]);
  if (adapters.length) rows.push(["Adapters", adapters.join(", ")]);
  return rows.map(([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value)));
}

function addCard(name) {
  const element = byId("model").content.firstElementChild.cloneNode(true);
  element.querySelector("h2").textContent = name;
  for (const action of ["load", "unload"]) {
    const button = element.querySelector(`button.${action}`);
    button.setAttribute("aria-label", `${button.textContent} ${name}`);
    // The event stream reports the outcome, and also shows when the server cannot be reached.
    button.onclick = () => call(`api/models/${encodeURIComponent(name)}/${action}`, "POST").catch(() => {});
  }
  const next = [...cards.keys()].sort().find((other) => other > name);
  byId("models").insertBefore(element, cards.get(next)?.element ?? null);
  cards.set(name, { element });
  return cards.get(name);
}

const handlers = {
  model(model) {
    const card = cards.get(model.name) ?? addCard(model.name);
    const part = (selector) => card.element.querySelector(selector);
    Object.assign(card, { model, received: performance.now() });
    card.element.dataset.state = part(".state").textContent = model.state;
    part(".source").textContent = model.source;
    part("button.load").disabled = ["starting", "ready"].includes(model.state);
    part("button.unload").disabled = ["stopped", "draining"].includes(model.state);
    part("dl").replaceChildren(...facts(model));
    // Redraw only on a change, since that closes any log that the user has opened.
    if (card.error !== (card.error = JSON.stringify(model.last_error))) {
      part(".failure").replaceChildren(...(model.last_error ? [errorBox(model.last_error, "Last error, ")] : []));
    }
    drawStarts(card);
  },
  removed({ name }) {
    cards.get(name)?.element.remove();
    cards.delete(name);
  },
  config({ error }) {
    byId("problem").replaceChildren(...(error ? [errorBox(error, "Not reloaded, ")] : []));
  },
};

// This uses fetch, because EventSource cannot send the header with the key.
async function follow() {
  const response = await call("api/events");
  [...cards.keys()].forEach((name) => handlers.removed({ name }));
  if (!response.ok) {
    const { error } = await response.json();
    byId("problem").replaceChildren(...(key || response.status !== 401 ? [errorBox(error, "")] : []));
    byId("link").textContent = "not signed in";
    byId("login").hidden = response.status !== 401;
    return new Promise((resolve) => (signedIn = resolve));
  }
  byId("login").hidden = true;
  byId("link").textContent = "live";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the stream has ended");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const [, kind, data] of events.map((event) => event.match(/^event: (\w+)\ndata: (.*)$/s) ?? [])) {
      handlers[kind]?.(JSON.parse(data));
    }
  }
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  key = event.target.querySelector("input").value.trim();
  sessionStorage.setItem("key", key);
  signedIn();
};

setInterval(() => {
  if (byId("link").textContent !== "live") return;
  for (const card of cards.values()) if (card.model.state === "starting") drawStarts(card);
}, 100);

(async () => {
  for (;;) {
    await follow().catch(() => {
      byId("link").textContent = "the server is out of reach; trying again";
      return new Promise((resolve) => setTimeout(resolve, 1000));
    });
  }
})();
