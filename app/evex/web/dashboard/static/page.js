// Keeps a server-rendered page current, and sends its actions.
const byId = (id) => document.getElementById(id);

// The proof arrives once, in the fragment, and stays in storage that no other origin can read.
if (location.hash.startsWith("#proof=")) {
  localStorage.proof = location.hash.slice("#proof=".length);
  history.replaceState(null, "", location.pathname);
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
  for (const fresh of main.querySelectorAll("[data-keep]")) fresh.replaceWith(byId(fresh.id) ?? fresh);
  // An approval that appears under the pointer must not take a click that was meant for something else.
  for (const button of main.querySelectorAll(".approval .primary")) {
    if (byId(button.id) && !byId(button.id).disabled) continue;
    button.disabled = true;
    setTimeout(() => byId(button.id)?.removeAttribute("disabled"), 700);
  }
  byId("main").replaceChildren(...main.childNodes);
  document.title = page.title;
  byId(focused)?.focus({ preventScroll: true });
}

function setLink(text, live) {
  byId("link").textContent = text;
  byId("link").classList.toggle("live", live);
}

let events;

function listen() {
  events = new EventSource(`/events?follow=${encodeURIComponent(document.body.dataset.follow)}`);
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

document.addEventListener("visibilitychange", relisten);
document.addEventListener("pointerdown", () => (pressed = true));
for (const name of ["pointerup", "pointercancel"]) document.addEventListener(name, () => (pressed = false));
setInterval(() => document.hidden || reload(), 60_000); // for the times shown
relisten();

document.addEventListener("submit", async (event) => {
  const form = event.target;
  event.preventDefault();
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  event.submitter.disabled = true;
  let refusal = "";
  try {
    const response = await fetch(`/actions/${form.dataset.action}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-CSRF-Token": localStorage.proof ?? "" },
      body: JSON.stringify(Object.fromEntries(new FormData(form))),
    });
    if (response.ok) form.reset();
    else refusal = (await response.json()).error.message;
  } catch {
    refusal = "EVEX did not answer, so this may not have been done.";
  }
  event.submitter.disabled = false;
  byId("refusal").textContent = refusal;
  byId("refusal").hidden = !refusal;
  reload();
});
