// Keeps a server-rendered page current, and sends its actions.
const byId = (id) => document.getElementById(id);

// The proof arrives once, in the fragment, and stays in storage that no other origin can read.
if (location.hash.startsWith("#proof=")) {
  localStorage.proof = location.hash.slice("#proof=".length);
  history.replaceState(null, "", location.pathname);
}

// A control that has just appeared, moved or changed its meaning must not take a click that was meant for another.
// It is not `disabled`, which would cost it the keyboard's focus.
const SETTLE_MS = 700;
const unsettled = new Map(); // a timer for each such control, by its identity
const buttons = () => [...document.querySelectorAll("form[data-action] button")];

function identity(button) {
  const fields = [...button.form.querySelectorAll("[type=hidden]")].map((field) => field.value);
  return JSON.stringify([button.form.dataset.action, ...fields]);
}

function place(button) {
  const { x, y } = button.getBoundingClientRect();
  return `${identity(button)} at ${Math.round(x)}, ${Math.round(y)}`;
}

function markUnsettled() {
  for (const button of buttons()) button.ariaDisabled = unsettled.has(identity(button)) ? "true" : null;
}

function unsettle(some) {
  for (const key of some.map(identity)) {
    clearTimeout(unsettled.get(key));
    unsettled.set(key, setTimeout(() => (unsettled.delete(key), markUnsettled()), SETTLE_MS));
  }
  markUnsettled();
}

function changePage(change) {
  const before = new Set(buttons().map(place));
  change();
  unsettle(buttons().filter((button) => !before.has(place(button))));
}

let reloading = false;
let outdated = false;
let pressed = false;

async function reload() {
  outdated = true;
  if (reloading) return;
  reloading = true;
  try {
    while (outdated) {
      outdated = false;
      const response = await fetch(location.href);
      if (response.status === 401) return location.reload();
      const html = await response.text();
      // What is under the pointer must not change in the middle of a click, nor a selection vanish.
      while (pressed || !getSelection().isCollapsed) await new Promise((resume) => setTimeout(resume, 200));
      show(new DOMParser().parseFromString(html, "text/html"));
    }
  } catch {
    // The stream reloads the page when it reconnects.
  } finally {
    reloading = false;
  }
}

function show(page) {
  const focused = document.activeElement.id;
  const main = document.adoptNode(page.getElementById("main"));
  changePage(() => {
    for (const fresh of main.querySelectorAll("[data-keep]")) fresh.replaceWith(byId(fresh.id) ?? fresh);
    byId("main").replaceChildren(...main.childNodes);
  });
  document.title = page.title;
  byId(focused)?.focus({ preventScroll: true });
}

function setLink(text, live) {
  byId("link").textContent = text;
  byId("link").classList.toggle("live", live);
}

let events;

function listen() {
  events = new EventSource(`${document.body.dataset.prefix}/events?follow=${encodeURIComponent(document.body.dataset.follow)}`);
  events.addEventListener("snapshot", () => (setLink("Live", true), reload()));
  events.addEventListener("change", reload);
  events.addEventListener("output", (event) => {
    const output = byId("output");
    if (!output) return;
    output.append(`${JSON.parse(event.data).text}\n`);
    if (output.childNodes.length > 500) output.firstChild.remove();
    output.scrollTop = output.scrollHeight;
  });
  events.onerror = () => {
    setLink("Reconnecting", false);
    if (events.readyState === EventSource.CLOSED) setTimeout(() => (reload(), relisten()), 3000);
  };
}

// A browser allows six connections to one server, so tabs in the background give theirs up.
function relisten() {
  events?.close();
  if (!document.hidden) listen();
}

unsettle(buttons()); // the first half of a double click may have opened this page
document.addEventListener("visibilitychange", relisten);
document.addEventListener("pointerdown", () => (pressed = true));
for (const name of ["pointerup", "pointercancel"]) document.addEventListener(name, () => (pressed = false));
setInterval(() => document.hidden || reload(), 60_000); // for the times shown
relisten();

document.addEventListener("submit", async (event) => {
  const form = event.target;
  event.preventDefault();
  const isTooSoon = unsettled.has(identity(event.submitter));
  if (!isTooSoon && form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  unsettle([event.submitter]); // however long a run of clicks, no more than its first acts
  if (isTooSoon) return;
  let refusal = "";
  try {
    const response = await fetch(`${document.body.dataset.prefix}/actions/${form.dataset.action}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-CSRF-Token": localStorage.proof ?? "" },
      body: JSON.stringify(Object.fromEntries(new FormData(form))),
    });
    if (response.ok) form.reset();
    else refusal = (await response.json()).error.message;
  } catch {
    refusal = "EVEX did not answer, so this may not have been done.";
  }
  changePage(() => Object.assign(byId("refusal"), { textContent: refusal, hidden: !refusal }));
  reload();
});
