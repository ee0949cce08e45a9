// Limits the prompts that run at once in all of a browser's tabs.
//
// Each holds one of the browser's six connections to the server, and with none left no click would get through. The
// oldest gives way, since that needs no agreement between tabs, and a tab that has died can never block a new prompt.

export const MAX_PROMPTS = 3;

/** Announces a prompt, and calls `giveWay` if too many newer ones run. Returns a function to call when it has ended. */
export function announcePrompt(giveWay) {
  const channel = new BroadcastChannel("weightlift prompts");
  const id = Math.random();
  const newer = new Set();
  channel.onmessage = ({ data }) => {
    if (data.isRunning) newer.add(data.id);
    else newer.delete(data.id);
    if (newer.size >= MAX_PROMPTS) giveWay();
  };
  channel.postMessage({ id, isRunning: true });
  return () => {
    channel.postMessage({ id, isRunning: false });
    channel.close();
  };
}
