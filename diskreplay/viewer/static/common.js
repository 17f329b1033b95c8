// Building elements and asking the server. Stored text only ever becomes text nodes.

export const byId = (id) => document.getElementById(id);
export const count = (number) => number.toLocaleString("en-US");
export const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

export function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

export function button(text, label, onclick) {
  return Object.assign(make("button", "icon", text), { ariaLabel: label, onclick });
}

// Leaves the same text be, so that a selection lasts and a screen reader is not told twice.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function showIfAny(element, text) {
  setText(element, text);
  element.hidden = !text;
}

export async function ask(name, parameters = {}, signal = null) {
  const response = await fetch(`api/${name}?${new URLSearchParams(parameters)}`, { signal });
  if (!response.ok) {
    const { error } = await response.json();
    throw Object.assign(new Error(error), { isGone: response.status === 410 });
  }
  const isJson = response.headers.get("Content-Type") === "application/json";
  return isJson ? response.json() : new Uint8Array(await response.arrayBuffer());
}
