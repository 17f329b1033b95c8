// The return and the length of each ended episode, by id. A click opens the nearest one.

import {
  ask, button, byId, count, counted, make, serially, setChildren, showIfAny,
} from "./common.js";
import { FILTER, filter } from "./filter.js";
import { Graph } from "./graph.js";
import { storeColour, storeName } from "./names.js";
import { player } from "./player.js";
import { openRef, partsOf, watch } from "./view.js";

const MEAN_REACH = 8;
const MEAN = { width: 1.8 };
const NO_DOTS = { x: [], y: [], ref: [], is_finished: [] };
const BLANK = { x: [], low: [], mean: [], high: [], span: [0, -1], dots: NO_DOTS };

let summary = null;

function movingMean(xs, values) {
  const known = values.filter((value) => value !== null);
  const reach = Math.min(Math.floor(known.length / 16), MEAN_REACH);
  const means = known.map((_, i) => {
    const near = known.slice(Math.max(i - reach, 0), i + reach + 1);
    return near.reduce((sum, value) => sum + value / near.length, 0);
  });
  return [xs.filter((_, i) => values[i] !== null), means];
}

// As the server shows numbers: some digits, but never fewer than two decimals.
function brief(value, digits) {
  const isSmall = Math.abs(value) < 10 ** (digits - 2);
  return Number(isSmall ? value.toPrecision(digits) : value.toFixed(2));
}

class Chart {
  #graph = new Graph("episode");
  #note = make("span", "note muted");
  #warning = button("warning", "", () => this.#openNextOdd());
  #hoverRing = make("div", "ring");
  #openRing = make("div", "ring open");
  #data = null;
  #caption = "";
  #digits = 0;
  #hovered = null;
  #pressed = null;
  #open = null;

  constructor(name, title, colour) {
    Object.assign(this, { name, colour, element: byId(`${name}-chart`) });
    const area = this.#graph.element;
    area.append(this.#hoverRing, this.#openRing);
    area.onpointermove = (event) => this.#hover(this.#nearest(event));
    area.onpointerleave = () => this.#hover(null);
    // A click's position is rounded to whole pixels, so it may be nearer to another dot.
    area.onpointerup = (event) => (this.#pressed = this.#hovered ?? this.#nearest(event));
    area.onclick = () => this.#pressed && player.present(this.#pressed.ref);
    const header = make("header", "", make("h2", "", title), this.#note, this.#warning);
    this.element.append(header, area);
    this.#warning.hidden = this.#hoverRing.hidden = this.#openRing.hidden = true;
  }

  show(charts) {
    const { count: ended, unfinished: cut } = charts;
    const split = `${count(ended - cut)} finished, ${count(cut)} cut (not in the mean)`;
    this.#digits = charts.digits;
    this.#draw(charts[this.name], cut ? split : counted(ended, "ended episode"));
  }

  fail(error) {
    this.#hovered = null;
    this.#draw(BLANK, `Not drawn: ${error.message}`);
  }

  #draw(data, caption) {
    [this.#data, this.#caption] = [data, caption];
    const odd = data.not_finite?.count;
    showIfAny(this.#warning, odd ? `${count(odd)} NaN or infinite` : "");
    const [first, last] = data.span;
    this.#graph.show({ first, last, columns: [data.low, data.high], paint: () => this.#paint() });
  }

  // `episode` is the player's, or null.
  mark(episode) {
    const y = Number(episode?.[this.name] ?? NaN);
    const isDrawn = Number.isFinite(y) && episode.ended !== "open";
    this.#open = isDrawn ? { x: episode.episode, y } : null;
    this.#graph.place(this.#openRing, this.#open);
  }

  #paint() {
    const [graph, { x, low, mean, high, dots, is_thinned, not_finite }] = [this.#graph, this.#data];
    const colours = dots.ref.map((ref, i) => (dots.is_finished[i] ? this.#colourOf(ref) : "muted"));
    const isMixed = summary.stores.length > 1;
    const hasOwnMeans = isMixed && !is_thinned;
    if (is_thinned) graph.band(x, low, high, this.colour, 0.15);
    for (const colour of new Set(colours)) {
      const ys = dots.y.map((y, i) => (colours[i] === colour ? y : null));
      graph.dots(dots.x, ys, colour, isMixed ? 0.7 : 0.45);
      if (hasOwnMeans && colour !== "muted") graph.line(...movingMean(dots.x, ys), colour, MEAN);
    }
    if (!hasOwnMeans) graph.line(...movingMean(x, mean), isMixed ? "text" : this.colour, MEAN);
    graph.marks(not_finite?.x ?? []);
    graph.place(this.#openRing, this.#open);
    this.#hover(this.#hovered);
  }

  #colourOf(ref) {
    return summary.has_stores ? storeColour(partsOf(ref).store, summary.stores) : this.colour;
  }

  #nearest(event) {
    const { x, y, ref } = this.#data?.dots ?? {};
    const at = x ? this.#graph.nearest(event, x, y) : -1;
    return at < 0 ? null : { x: x[at], y: y[at], ref: ref[at] };
  }

  #hover(dot) {
    this.#hovered = dot;
    this.#graph.place(this.#hoverRing, dot);
    const text = dot ? `${brief(dot.y, this.#digits)} in episode ${dot.x}` : this.#caption;
    const store = dot && summary.has_stores && storeName(partsOf(dot.ref).store, summary.stores);
    setChildren(this.#note, ...(store ? [`${text} of `, store] : [make("span", "", text)]));
    this.#note.title = this.#note.textContent;
  }

  #openNextOdd() {
    const { ref } = this.#data.not_finite;
    player.present(ref[(ref.indexOf(openRef()) + 1) % ref.length]);
  }
}

const charts = [new Chart("return", "Return", "line-0"), new Chart("length", "Length", "line-2")];

const load = serially(async () => {
  if (!summary) return;
  const answer = await ask("charts", filter()).catch((error) => error);
  if (answer instanceof TypeError) return; // The header says that the viewer does not answer.
  for (const chart of charts) {
    if (answer instanceof Error) chart.fail(answer);
    else chart.show(answer);
  }
});

export function update(latest) {
  summary = latest;
  byId("return-chart").hidden = !summary.has_returns;
  byId("no-returns").hidden = summary.has_returns || !summary.episodes;
  load();
}

watch(FILTER, load);
addEventListener("episode", ({ detail }) => charts.forEach((chart) => chart.mark(detail)));
