// Loaded into every action, since the runner sets these variables anew for each. Version 2 of GitHub's cache shares its
// address with artifacts. Version 1 has one of its own, so artifacts go to GitHub untouched.
if (process.env.ACTIONS_RUNTIME_TOKEN && process.env.KEYRUN_GATE) {
  process.env.ACTIONS_CACHE_URL = `http://${process.env.KEYRUN_GATE}/cache/actions/`;
  delete process.env.ACTIONS_CACHE_SERVICE_V2;
}
