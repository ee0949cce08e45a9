// Shows how much memory the host and each GPU have, and who holds it.

import { h } from "./dom.js";
import { percent, poolName, size } from "./format.js";

export function memoryPools({ server, models }) {
  const pools = Object.entries(server.memory).map(([pool, { total, usable, free }]) => {
    const reserved = models.reduce((sum, model) => sum + (model.memory.reserved[pool] ?? 0), 0);
    const others = total - usable;
    const share = (kind, bytes) => h(`span.${kind}`, { style: { width: percent(bytes, total) } });
    const name = h("b", null, `Memory on ${poolName(pool)}`);
    return h(
      "div.pool",
      { key: pool },
      h("p", null, name, " ", h("span", null, `${size(free)} free of ${size(total)}`)),
      h("div.meter", { "aria-hidden": true }, share("reserved", reserved), share("others", others)),
      h("p.faint", null, `${size(reserved)} for models`, others > 0 && `, ${size(others)} held by other programs`),
    );
  });
  return h("div", { id: "memory" }, pools);
}
