// The tab's storage. A browser that is set to keep no data for sites has none, and the page then works without.

export const storage = (() => {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
})();
