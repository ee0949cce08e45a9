// Reads server-sent events from a reply. `EventSource` can send neither a key nor a body.

/** Yields each event as `{ kind, data }`, both of them text. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  let event = { kind: "", lines: [] };
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (unread + chunk.value).split(/\r?\n/);
    unread = lines.pop();
    for (const line of lines) {
      const [, field, value] = line.match(/^(event|data): ?(.*)$/s) ?? [];
      if (field === "event") event.kind = value;
      if (field === "data") event.lines.push(value);
      if (line !== "") continue;
      if (event.lines.length) yield { kind: event.kind, data: event.lines.join("\n") };
      event = { kind: "", lines: [] };
    }
  }
}
