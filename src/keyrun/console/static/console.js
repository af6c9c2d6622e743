// Every page works without this. It keeps live pages current, copies, asks before harm, and scrolls the log.
"use strict";

const SHORTEST_PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 15000;

const byId = (id) => document.getElementById(id);
const announce = (text) => (byId("announcer").textContent = text);

// Changes `old` in place, so that focus, selection, scrolling, open details and typed text all stay.
function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.isEqualNode(fresh) || old.matches("input, textarea, select")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const kept = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...old.children]) if (child.id && !kept.has(child.id)) child.remove();
  const named = new Map([...old.children].map((child) => [child.id, child]));
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const twin = child.id ? named.get(child.id) : next && !next.id && next;
    if (!twin || twin.nodeName !== child.nodeName || actionOf(twin) !== actionOf(child)) {
      old.insertBefore(child, next);
      continue;
    }
    next = skipTo(twin, next);
    patch(twin, child);
  }
  removeFrom(next, null);
}

// A button that has the focus must not turn from "Cancel" into "Re-run".
const actionOf = (node) => node.getAttribute?.("action");

function skipTo(twin, next) {
  const isAhead = next && (twin === next || next.compareDocumentPosition(twin) & Node.DOCUMENT_POSITION_FOLLOWING);
  if (isAhead) removeFrom(next, twin);
  else twin.parentNode.insertBefore(twin, next);
  return twin.nextSibling;
}

function removeFrom(node, end) {
  while (node !== end) {
    const after = node.nextSibling;
    node.remove();
    node = after;
  }
}

function placeLog() {
  const log = byId("log");
  const mark = log?.querySelector(".marked");
  if (log?.dataset.opensAt === "end") log.scrollTop = log.scrollHeight;
  if (log?.dataset.opensAt === "mark" && mark) log.scrollTop = mark.offsetTop - log.clientHeight / 6;
}

function show(fresh) {
  const log = byId("log");
  const follows = !log || (log.dataset.opensAt === "end" && log.scrollHeight - log.scrollTop - log.clientHeight < 40);
  patch(byId("page"), fresh.getElementById("page"));
  if (follows) placeLog();
  if (document.title !== fresh.title) announce((document.title = fresh.title));
}

async function keepCurrent() {
  const control = byId("live-switch");
  let isPaused = false;
  let isAway = false;
  let pause = SHORTEST_PAUSE_MS;
  const label = () => (control.textContent = isPaused ? "Resume updates" : isAway ? "Reconnecting…" : "Pause updates");
  control.addEventListener("click", () => label((isPaused = !isPaused)));
  control.hidden = false;
  while (byId("page").hasAttribute("data-live")) {
    label();
    await new Promise((resume) => setTimeout(resume, pause));
    if (isPaused || document.hidden) continue;
    const [began, address] = [performance.now(), location.href];
    try {
      const response = await fetch(address, { signal: AbortSignal.timeout(60000) });
      if (response.status === 401) return location.reload();
      if (!response.ok) throw new Error(response.statusText);
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      if (address === location.href && !isPaused) show(fresh);
      // A busy server is asked less often.
      pause = Math.min(LONGEST_PAUSE_MS, Math.max(SHORTEST_PAUSE_MS, 5 * (performance.now() - began)));
      isAway = false;
    } catch {
      pause = Math.min(LONGEST_PAUSE_MS, 2 * pause);
      isAway = true;
    }
  }
  control.hidden = true;
}

async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  // Over plain HTTP there is no clipboard, and the text stays selected.
  await navigator.clipboard?.writeText(code.textContent);
  announce((button.textContent = navigator.clipboard ? "Copied" : "Selected"));
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function markLine(link) {
  for (const line of byId("log").querySelectorAll(".marked")) line.classList.remove("marked");
  link.parentNode.classList.add("marked");
  byId("log").dataset.opensAt = "mark";
  history.replaceState(null, "", link.href);
}

document.addEventListener("click", (event) => {
  if (event.target.matches("[data-copy]")) copy(event.target);
  if (event.target.matches("#log > div > a") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    markLine(event.target);
  }
});

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

// So that reloading does not send the form again.
if (byId("main").dataset.address) history.replaceState(null, "", byId("main").dataset.address);
placeLog();
if (byId("page").hasAttribute("data-live")) keepCurrent();
