// Building elements and asking the server. Stored text only ever becomes text nodes.

export const byId = (id) => document.getElementById(id);
export const count = (number) => number.toLocaleString("en-US");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
export const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);

export function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

export function button(className, text, onclick, label = null) {
  return Object.assign(make("button", className, text), { onclick, ariaLabel: label });
}

// A listener, since an `onkeydown` that happens to return false cancels every other key.
export function onEnter(element, act) {
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault(); // Or it would also press a button that `act` moves the focus to.
    act(event.target);
  });
}

// These leave the same content be, so that a selection, a click or the focus outlasts an update.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function setChildren(element, ...children) {
  const [old, { childNodes: fresh }] = [element.childNodes, make("div", "", ...children)];
  const isKept = (node, i) => node.isEqualNode(fresh[i]);
  if (old.length !== fresh.length || ![...old].every(isKept)) element.replaceChildren(...fresh);
}

export function showIfAny(element, text) {
  setText(element, text);
  element.hidden = !text;
}

// An array repeats its parameter.
export function queryOf(parameters) {
  const pairs = ([name, value]) => [value].flat().map((each) => [name, each]);
  return new URLSearchParams(Object.entries(parameters).flatMap(pairs));
}

export async function ask(name, parameters = {}, signal = null) {
  const response = await fetch(`api/${name}?${queryOf(parameters)}`, { signal });
  if (!response.ok) throw new Error((await response.json()).error);
  const isJson = response.headers.get("Content-Type") === "application/json";
  return isJson ? response.json() : new Uint8Array(await response.arrayBuffer());
}

// Runs one call at a time, and one more if any came meanwhile. A slow call is never cut short, or
// a busy writer could keep it from finishing.
export function serially(work) {
  let [running, isDue] = [null, false];
  const run = async () => {
    try {
      while (isDue) {
        isDue = false;
        await work();
      }
    } finally {
      running = null;
    }
  };
  return () => {
    isDue = true;
    return (running ??= run());
  };
}
