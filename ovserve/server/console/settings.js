// Turns the settings form into the fields of a request.

import { byId } from "./dom.js";

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];
const EXAMPLE_TOOL = {
  name: "get_weather",
  description: "Get the current weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};

const form = byId("settings");
const fields = form.elements;

/** If a setting is wrong, opens the form and points at it. */
export function checkSettings() {
  try {
    tools();
    fields.tools.setCustomValidity("");
  } catch (error) {
    fields.tools.setCustomValidity(`This is not JSON: ${error.message}`);
  }
  if (!form.checkValidity()) setOpen(true);
  return form.reportValidity();
}

/** An empty setting is left out, so that the model's own default holds. */
export function requestFor(conversation) {
  const system = fields.system.value.trim();
  const request = {
    messages: system ? [{ role: "system", content: system }, ...conversation] : conversation,
    tools: tools(),
  };
  for (const name of NUMBERS) {
    if (fields[name].value) request[name] = fields[name].valueAsNumber;
  }
  return request;
}

/** One tool or a list, each in OpenAI's wrapper or without it. */
function tools() {
  const text = fields.tools.value.trim();
  if (!text) return undefined;
  const wrap = (tool) => (tool?.function ? tool : { type: "function", function: tool });
  return [JSON.parse(text)].flat().map(wrap);
}

function setOpen(open) {
  form.hidden = !open;
  byId("show-settings").ariaExpanded = open;
}

byId("show-settings").addEventListener("click", () => setOpen(form.hidden));
byId("example-tool").addEventListener("click", () => {
  fields.tools.value = JSON.stringify([EXAMPLE_TOOL]);
});
fields.tools.addEventListener("input", () => fields.tools.setCustomValidity(""));
