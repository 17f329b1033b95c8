// A chart with one figure for each ended episode. A click opens the episode under it.

import { count, make } from "./common.js";
import { Graph } from "./graph.js";

const brief = (value) => (value === null ? "none" : String(Number(value.toPrecision(5))));

function movingMean(values) {
  const reach = Math.floor(values.length / 16);
  return values.map((_, i) => {
    const near = values.slice(Math.max(i - reach, 0), i + reach + 1).filter((v) => v !== null);
    return near.length ? near.reduce((sum, value) => sum + value / near.length, 0) : null;
  });
}

export class Chart {
  #graph = new Graph();
  #note = make("span", "muted");
  #data = null;
  #total = 0;
  #isSet = false;
  #chosen = null;

  constructor(element, name, line, choose) {
    this.element = element;
    this.line = line;
    element.append(make("header", "", make("h2", "", name), this.#note), this.#graph.element);
    const area = this.#graph.element;
    area.onpointermove = (event) => this.#total && this.#hover(this.#pointAt(event));
    area.onpointerleave = () => this.#rest();
    area.onclick = (event) => this.#total && choose(this.#data.id[this.#pointAt(event)]);
  }

  show(data, total, isSet) {
    [this.#data, this.#total, this.#isSet] = [data, total, isSet];
    const { start, low, mean, high } = data;
    const paint = () => {
      if (this.#isGrouped) this.#graph.band(start, low, high, this.line, 0.2);
      else this.#graph.dots(start, mean, this.line, 0.45);
      this.#graph.line(start, this.#isGrouped ? mean : movingMean(mean), this.line, { width: 1.8 });
    };
    this.#graph.show({ first: 0, last: Math.max(total - 1, 0), columns: [low, high], paint });
    this.#rest();
  }

  mark(id) {
    this.#chosen = id;
    if (this.#data) this.#rest();
  }

  get #isGrouped() {
    return this.#data.start.length < this.#total;
  }

  #pointAt(event) {
    const x = this.#graph.xOf(event);
    return this.#data.start.findLastIndex((start) => start <= x);
  }

  #rest() {
    if (!this.#data) return;
    const kind = this.#isGrouped ? ": mean and range" : "";
    const episodes = this.#total === 1 ? "episode" : "episodes";
    const order = this.#isSet ? ", store after store" : "";
    this.#note.textContent = `${count(this.#total)} ended ${episodes}${order}${kind}`;
    this.#graph.point(this.#data.start[this.#data.id.indexOf(this.#chosen)] ?? null);
  }

  #hover(point) {
    const { start, low, mean, high, id } = this.#data;
    this.#graph.point(start[point]);
    this.#note.textContent = this.#isGrouped
      ? `mean ${brief(mean[point])}, from ${brief(low[point])} to ${brief(high[point])}`
      : `${brief(mean[point])} in episode ${id[point]}`;
  }
}
