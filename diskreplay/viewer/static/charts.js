// The return and the length of each ended episode, by id. A click opens the nearest one.

import { ask, button, byId, count, counted, make, serially, setText, showIfAny } from "./common.js";
import { FILTER, filter } from "./filter.js";
import { Graph } from "./graph.js";
import { player } from "./player.js";
import { openRef, partsOf, watch } from "./view.js";

const MEAN_REACH = 8;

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

// As the server shows numbers: five digits, but never fewer than two decimals.
const brief = (value) => Number(Math.abs(value) < 1e3 ? value.toPrecision(5) : value.toFixed(2));

class Chart {
  #graph = new Graph("episode");
  #note = make("span", "note muted");
  #warning = button("warning", "", () => this.#openNextOdd());
  #hoverRing = make("div", "ring");
  #openRing = make("div", "ring open");
  #data = null;
  #caption = "";
  #hovered = null;
  #open = null;

  constructor(name, title, colour) {
    Object.assign(this, { name, colour, element: byId(`${name}-chart`) });
    const area = this.#graph.element;
    area.append(this.#hoverRing, this.#openRing);
    area.onpointermove = (event) => this.#hover(this.#nearest(event));
    area.onpointerleave = () => this.#hover(null);
    area.onclick = (event) => {
      const dot = this.#nearest(event);
      if (dot) player.present(dot.ref);
    };
    const header = make("header", "", make("h2", "", title), this.#note, this.#warning);
    this.element.append(header, area);
    this.#warning.hidden = this.#hoverRing.hidden = this.#openRing.hidden = true;
  }

  show(charts) {
    const data = (this.#data = charts[this.name]);
    const { count: ended, unfinished: cut } = charts;
    const split = `${count(ended - cut)} finished, ${count(cut)} cut (not in the mean)`;
    this.#caption = cut ? split : counted(ended, "ended episode");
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
    const only = (kind) => dots.y.map((y, i) => (dots.is_finished[i] === kind ? y : null));
    if (is_thinned) graph.band(x, low, high, this.colour, 0.15);
    graph.dots(dots.x, only(true), this.colour, 0.45);
    graph.dots(dots.x, only(false), "muted", 0.45);
    graph.line(...movingMean(x, mean), this.colour, { width: 1.8 });
    graph.marks(not_finite?.x ?? []);
    graph.place(this.#openRing, this.#open);
    this.#hover(this.#hovered);
  }

  #nearest(event) {
    const { x, y, ref } = this.#data?.dots ?? {};
    const at = x ? this.#graph.nearest(event, x, y) : -1;
    return at < 0 ? null : { x: x[at], y: y[at], ref: ref[at] };
  }

  #hover(dot) {
    this.#hovered = dot;
    this.#graph.place(this.#hoverRing, dot);
    const store = dot && summary.has_stores ? ` of ${partsOf(dot.ref).store}` : "";
    setText(this.#note, dot ? `${brief(dot.y)} in episode ${dot.x}${store}` : this.#caption);
    this.#note.title = this.#note.textContent;
  }

  #openNextOdd() {
    const { ref } = this.#data.not_finite;
    player.present(ref[(ref.indexOf(openRef()) + 1) % ref.length]);
  }
}

const charts = [new Chart("return", "Return", "line-0"), new Chart("length", "Length", "line-2")];

const load = serially(async () => {
  // The table says what is wrong with a filter.
  const data = summary && (await ask("charts", filter()).catch(() => null));
  for (const chart of data ? charts : []) chart.show(data);
});

export function update(latest) {
  summary = latest;
  byId("return-chart").hidden = !summary.has_returns;
  byId("no-returns").hidden = summary.has_returns || !summary.episodes;
  load();
}

watch(FILTER, load);
player.onEpisode = (episode) => charts.forEach((chart) => chart.mark(episode));
