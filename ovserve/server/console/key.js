// Asks for the API key, and keeps it for as long as the tab is open.

import { byId } from "./dom.js";

const STORED = "ovserve.key";
const dialog = byId("key-dialog");
const form = dialog.querySelector("form");
const waiting = [];

export function keyHeaders() {
  const key = sessionStorage.getItem(STORED);
  return key ? { Authorization: `Bearer ${key}` } : {};
}

/** Resolves once a key is given. If the dialog is dismissed, a button brings it back. */
export function askForKey() {
  if (!waiting.length) {
    const refused = sessionStorage.getItem(STORED) !== null;
    byId("key-note").textContent = refused ? "The server refused that key." : "";
    byId("unlock").hidden = false;
    dialog.showModal();
  }
  return new Promise((resolve) => waiting.push(resolve));
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(STORED, form.elements.key.value.trim());
  form.reset();
  dialog.close();
  byId("unlock").hidden = true;
  for (const resolve of waiting.splice(0)) resolve();
});

byId("unlock").addEventListener("click", () => dialog.showModal());
