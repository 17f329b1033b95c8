// Names that may not fit, and the colours that tell stores apart.

import { make } from "./common.js";

const TAIL = 10;
const LEAST_SHARED = 8;
const COLOURS = 8;
const WORDS = /[\p{L}\p{N}.]{1,12}|./gsu;

export function storeColour(store, stores) {
  return `line-${Math.max(stores.indexOf(store), 0) % COLOURS}`;
}

// Gives a function that shows one of `names`. What they all share gives way first. If they share
// little, the middle does, since names tend to differ at their ends.
export function namer(names) {
  const all = [...new Set(names)].map((name) => name.match(WORDS) ?? []);
  return (text) => {
    const runs = all.length > 1 ? runsOf(text.match(WORDS) ?? [], all) : [];
    const parts = runs.some(([kind]) => kind === "shared") ? runs : headAndTail(text);
    const spans = parts.map(([kind, part]) => make("span", kind, part));
    const name = make("bdi", text.length > TAIL ? "long folding" : "long", ...spans);
    return Object.assign(name, { title: text });
  };
}

export const longName = namer([]);

export function storeName(store, stores, name = namer(stores)) {
  const element = name(store);
  element.classList.add("swatched");
  element.style.setProperty("--colour", `var(--${storeColour(store, stores)})`);
  return element;
}

function headAndTail(text) {
  const letters = [...text];
  const tail = letters.splice(-TAIL).join("");
  return [["own", letters.join("")], ["", tail]];
}

// A word is shared if every name has it at the same place, counted from either end.
function runsOf(words, all) {
  const allHave = (word, place) => all.every((other) => other.at(place) === word);
  const isShared = (word, i) => allHave(word, i) || allHave(word, i - words.length);
  const runs = joined(words.map((word, i) => [isShared(word, i) ? "shared" : "own", word]));
  return joined(runs.map(([kind, run]) => [run.length < LEAST_SHARED ? "own" : kind, run]));
}

function joined(parts) {
  const runs = [];
  for (const [kind, text] of parts) {
    if (runs.at(-1)?.[0] === kind) runs.at(-1)[1] += text;
    else runs.push([kind, text]);
  }
  return runs;
}
