// What the reader is looking at. Every part of the page draws from `view`, and the address holds
// all of it, so that a reload, a bookmark and the Back button all come back to it.

import { isSame, queryOf } from "./common.js";

const WRITE_MS = 350; // Browsers limit how often the address may change.
const DEFAULTS = {
  store: "",
  episode: "", // The store's own id. A lone store need not be named.
  uid: "", // Tells the store from another of the same name.
  step_id: "",
  step: "", // A step's number. It gives way to the id, which eviction does not shift.
  final: "", // Set on the observation that follows the step.
  sort: "episode",
  order: "descending",
  ended: "",
  where: [],
  from: "", // The table's first row, or "top". By default, the open episode's page.
  offset: "", // How many rows come before that one, in case it is deleted.
  speed: "30",
  zoom: "", // How many steps the plots cover.
  line: [], // FIELD:N, for each plot that starts at a later line.
  range: [], // FIELD:LOW to HIGH, for each camera whose range the reader has set.
  switch: [], // Cameras that are plotted, and matrices that are drawn.
};
const listeners = [];
// The view as each entry of the history was left, since Back does not wait for the next write.
const left = new Map();
let entry = Math.random();
let waiting = null;

export const view = read();
export const openRef = () => view.episode && `${view.store}:${view.episode}`;

// The listener learns which names changed, and whether the address changed them.
export function watch(names, listener) {
  listeners.push([names, listener]);
}

export function change(changes) {
  tell(record(changes), false);
}

// For a part of the page that has already moved, and so need not be told.
export function record(changes) {
  const names = assign(changes);
  if (names.length) waiting ??= setTimeout(write, WRITE_MS);
  return names;
}

// Each episode that the reader opens gets an entry in the browser's history.
export function openEpisode(ref) {
  if (ref === openRef()) return;
  const isFirst = !view.episode;
  write();
  left.delete(entry);
  const names = assign({ ...partsOf(ref), uid: "", step_id: "", step: "", final: "", zoom: "" });
  entry = Math.random();
  history[isFirst ? "replaceState" : "pushState"](entry, "", address());
  tell(names, false);
}

export function partsOf(ref) {
  const colon = ref.lastIndexOf(":");
  return { store: ref.slice(0, Math.max(colon, 0)), episode: ref.slice(colon + 1) };
}

function assign(changes) {
  const names = Object.keys(changes).filter((name) => !isSame(view[name], changes[name]));
  Object.assign(view, changes);
  return names;
}

function tell(changed, isFromAddress) {
  for (const [names, listener] of listeners) {
    if (names.some((name) => changed.includes(name))) listener(changed, isFromAddress);
  }
}

function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  const part = ([name, usual]) => [
    name,
    Array.isArray(usual) ? given.getAll(name) : given.get(name) || usual,
  ];
  return Object.fromEntries(Object.entries(DEFAULTS).map(part));
}

function address() {
  const own = Object.entries(view).filter(([name, value]) => !isSame(value, DEFAULTS[name]));
  const query = String(queryOf(Object.fromEntries(own)));
  return `#${query.replace(/%2F|%3A/g, decodeURIComponent)}`;
}

function write() {
  clearTimeout(waiting);
  waiting = null;
  const isWritten = address() === (location.hash || "#") && history.state === entry;
  if (!isWritten) history.replaceState(entry, "", address());
}

addEventListener("popstate", ({ state }) => {
  left.set(entry, { ...view });
  entry = state ?? Math.random();
  tell(record(left.get(entry) ?? read()), true);
});
addEventListener("beforeunload", write);
