// The theme follows the system until the user switches it.

import { byId } from "./dom.js";

const STORED = "ovserve.theme";
const system = matchMedia("(prefers-color-scheme: dark)");

const systemTheme = () => (system.matches ? "dark" : "light");
const theme = () => localStorage.getItem(STORED) ?? systemTheme();
const otherTheme = () => (theme() === "dark" ? "light" : "dark");

function apply() {
  document.documentElement.style.colorScheme = theme();
  byId("theme").textContent = otherTheme() === "dark" ? "Dark theme" : "Light theme";
}

byId("theme").addEventListener("click", () => {
  if (otherTheme() === systemTheme()) localStorage.removeItem(STORED);
  else localStorage.setItem(STORED, otherTheme());
  apply();
});
system.addEventListener("change", apply);
apply();
