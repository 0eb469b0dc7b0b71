// Live updates and keyboard shortcuts. Every page also works without this.
"use strict";

const button = document.getElementById("live");
let revision = document.body.dataset.revision;
let latestRevision = revision;
let stream = null;
let paused = false;
let refreshing = false;

// Update only the nodes that differ, to preserve focus, selection and scroll position.
function patchNode(node, newNode) {
  if (node.isEqualNode(newNode)) return;
  if (node.nodeName !== newNode.nodeName || node.nodeType !== Node.ELEMENT_NODE) {
    node.replaceWith(newNode);
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...newNode.getAttributeNames()])) {
    if (name === "open") continue;
    if (newNode.hasAttribute(name)) node.setAttribute(name, newNode.getAttribute(name));
    else node.removeAttribute(name);
  }
  const ids = new Set([...newNode.children].map((child) => child.id));
  for (const child of [...node.children]) if (child.id && !ids.has(child.id)) child.remove();
  let cursor = node.firstChild;
  for (const child of [...newNode.childNodes]) {
    if (child.id && [...node.children].some((old) => old.id === child.id)) {
      while (cursor && cursor.id !== child.id) cursor = removeNode(cursor);
    }
    if (cursor && (cursor.id || "") === (child.id || "")) {
      const next = cursor.nextSibling;
      patchNode(cursor, child);
      cursor = next;
    } else {
      node.insertBefore(child, cursor);
      if (child.matches?.(".row")) child.animate({ opacity: [0, 1] }, 500);
    }
  }
  while (cursor) cursor = removeNode(cursor);
}

function removeNode(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

async function refreshPage() {
  if (refreshing) return;
  refreshing = true;
  // Results must not move, so only the status is updated, from an empty search page.
  const isStatic = ["search", "why"].includes(document.body.dataset.page);
  try {
    while (stream && revision !== latestRevision) {
      const started = performance.now();
      const requestedRevision = latestRevision;
      // A timeline's URL selects the displayed range of rows, so that none of them is removed.
      const response = await fetch(isStatic ? "search" : document.body.dataset.liveUrl || location.href);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      for (const id of isStatic ? ["status", "alert"] : ["status", "alert", "main"]) {
        patchNode(document.getElementById(id), page.getElementById(id));
      }
      revision = requestedRevision;
      await new Promise((resolve) => setTimeout(resolve, 150 + 3 * (performance.now() - started)));
    }
  } catch {
    showState("Offline");
  } finally {
    refreshing = false;
  }
}

function showState(state) {
  button.textContent = button.dataset.state = state;
  button.hidden = false;
}

// Browsers limit the connections per server, so a hidden tab closes its event stream.
function connectStream() {
  stream?.close();
  stream = null;
  if (paused) showState("Paused");
  if (paused || document.hidden) return;
  stream = new EventSource("changes");
  stream.onerror = async () => {
    showState("Offline");
    // A team server refuses the stream once the sign-in has ended. Show its form instead.
    if (stream?.readyState !== EventSource.CLOSED) return;
    const response = await fetch("viewer.js").catch(() => null);
    if (response?.status === 401) location.reload();
  };
  stream.onmessage = (message) => {
    showState("Live");
    latestRevision = message.data;
    refreshPage();
  };
}

// A bundle never changes, so its pages have no button.
if (button) {
  button.addEventListener("click", () => {
    paused = !paused;
    connectStream();
  });
  document.addEventListener("visibilitychange", connectStream);
  connectStream();
}

function moveFocus(offset) {
  const targets = [...document.querySelectorAll(".row-link")];
  const index = targets.indexOf(document.activeElement);
  const findFirstVisible = () => targets.find((link) => link.getBoundingClientRect().top > 60);
  (index < 0 ? findFirstVisible() : targets[index + offset])?.focus();
}

const shortcuts = {
  "/": () => document.getElementById("q").select(),
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  "[": () => document.querySelector("a[rel=prev]")?.click(),
  "]": () => document.querySelector("a[rel=next]")?.click(),
};

document.addEventListener("keydown", (event) => {
  const hasModifier = event.metaKey || (event.ctrlKey && !event.getModifierState("AltGraph"));
  if (event.target.matches("input, select")) {
    if (event.key === "Escape") event.target.blur();
  } else if (Object.hasOwn(shortcuts, event.key) && !hasModifier) {
    event.preventDefault();
    shortcuts[event.key]();
  }
});
