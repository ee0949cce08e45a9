// Decides when the page is drawn, and when it asks the server again.

/** In a tab that nobody sees, the least time between two runs of a repeated task. */
const HIDDEN_PAUSE_MS = 10_000;

let draw = () => {};
let isDrawDue = false;

export function drawWith(callback) {
  draw = callback;
  redraw();
}

/** Draws the page before the next frame, once however often it is called. */
export function redraw() {
  if (isDrawDue) return;
  isDrawDue = true;
  requestAnimationFrame(() => {
    isDrawDue = false;
    draw();
  });
}

/**
 * Runs `task` for ever, one run at a time, and redraws after each. `task` returns the milliseconds until its next run.
 * Returns a function that has it run again as soon as it can.
 */
export function repeat(task) {
  let wake;
  (async () => {
    for (;;) {
      const woken = new Promise((resolve) => (wake = resolve));
      const pause = await task();
      redraw();
      const timer = setTimeout(wake, document.hidden ? Math.max(pause, HIDDEN_PAUSE_MS) : pause);
      await woken;
      clearTimeout(timer);
    }
  })();
  document.addEventListener("visibilitychange", () => wake());
  return () => wake();
}
