// The episode's timeline: a lane for each field of labels, and one for each kind of problem.

import { ask, button, byId, count, isSame, make, serially } from "./common.js";
import { player } from "./player.js";

const COLOURS = 7;
const CHECK_AFTER_MS = 300;

const [labels, problems] = [make("div", "lanes"), make("div", "lanes problems")];
export const timeline = Object.assign(make("div", "", labels, problems), { id: "timeline" });
let episode = null;
let checked = null; // The key of the episode whose problems are shown.
const shown = new Map();

// Places an element over the steps from `start` up to `stop`.
export function place(element, start, stop) {
  element.style.setProperty("--start", start);
  element.style.setProperty("--stop", stop);
  return element;
}

// How many steps lie to the left of the pointer, with the fraction.
export function stepsBefore(event, track) {
  const { left, width } = track.getBoundingClientRect();
  return ((event.clientX - left) / width) * episode.length;
}

export function lane(name, ...parts) {
  const track = make("div", "track", ...parts);
  track.onclick = (event) => {
    if (!event.target.closest("button")) player.seek(Math.floor(stepsBefore(event, track)));
  };
  const heading = Object.assign(make("bdi", "muted", name), { title: name });
  const element = make("div", "lane", heading, track);
  element.dataset.lane = name;
  return element;
}

// A label has the same colour in every episode.
function colourOf(text) {
  const hash = [...text].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 9973, 0);
  return `var(--line-${hash % COLOURS})`;
}

function mark({ start, stop, text }) {
  const steps = stop - start > 1 ? `steps ${start} to ${stop - 1}` : `step ${start}`;
  const element = button("mark", text, () => player.seek(start), `${text}: ${steps}`);
  element.title = element.ariaLabel;
  element.tabIndex = -1; // There may be hundreds, so a key of their own leads to them.
  element.style.setProperty("--colour", colourOf(text));
  return place(element, start, stop);
}

export function visitNextMark() {
  const startOf = (element) => Number(element.style.getPropertyValue("--start"));
  const all = [...timeline.querySelectorAll(".mark")].sort((a, b) => startOf(a) - startOf(b));
  const next = all.find((element) => startOf(element) > player.step) ?? all[0];
  next?.focus();
  next?.click();
}

function laneOf({ name, marks, more }) {
  const element = lane(name, ...marks.map(mark));
  if (more) element.append(make("span", "muted note", `${count(more)} more are not marked.`));
  return element;
}

function show(box, answer) {
  if (isSame(shown.get(box), answer)) return;
  shown.set(box, answer);
  box.replaceChildren(...(answer.error ? [make("p", "muted", answer.error)] : answer.map(laneOf)));
}

async function load(route, box) {
  const { key } = episode;
  const failure = (error) => ({ error: `The ${route} cannot be shown: ${error.message}.` });
  const answer = await ask(route, { key }).catch(failure);
  if (key !== episode?.key) return null;
  show(box, answer);
  return answer.error ? null : key;
}

const loadLabels = serially(() => episode && load("labels", labels));
// This may take seconds, so it lets the first pictures go ahead, and skips episodes already left.
const loadProblems = serially(async () => {
  await new Promise((resolve) => setTimeout(resolve, CHECK_AFTER_MS));
  const isDue = episode && episode.key !== checked && episode.ended !== "open";
  if (isDue) checked = await load("problems", problems);
});

addEventListener("episode", ({ detail }) => {
  if (detail?.key !== episode?.key) {
    checked = null;
    for (const box of [labels, problems]) show(box, []);
  }
  episode = detail;
  timeline.hidden = !episode;
  timeline.style.setProperty("--length", episode?.length ?? 1);
  loadLabels();
  loadProblems();
});
addEventListener("step", ({ detail }) => timeline.style.setProperty("--step", detail));
byId("controls").after(timeline);
