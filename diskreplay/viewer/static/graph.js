// A canvas with axes and a cursor. Null values leave gaps.

import { clamp, count, make, showIfAny } from "./common.js";

const LEFT = 58, RIGHT = 8, TOP = 8, BOTTOM = 20;
const MARK_ROOM = 20;
const graphs = new WeakMap();
const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries) graphs.get(target).redraw();
});

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const element of document.querySelectorAll(".graph")) graphs.get(element).redraw();
});

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function ticks(low, high, wanted, leastStep = 0) {
  const rough = Math.max(high / wanted - low / wanted, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / step);
  const all = Array.from({ length: wanted + 1 }, (_, i) => (first + i) * step);
  return all.filter((tick) => tick <= high + step * 1e-6);
}

function label(value) {
  const size = Math.abs(value);
  const brief = (number) => Number(number.toPrecision(7));
  if (size && (size >= 1e9 || size < 1e-4)) return brief(value).toExponential();
  if (size >= 1e6 && value % 1e4 === 0) return `${value / 1e6}M`;
  if (size >= 1e4 && value % 100 === 0) return `${value / 1e3}k`;
  return String(Number.isInteger(value) ? value : brief(value));
}

// Values far from zero for their spread, such as Unix times, are labelled from a base.
function baseOf(levels) {
  return Math.abs(levels[0]) > 1e4 * (levels.at(-1) - levels[0]) ? levels[0] : 0;
}

function extent(columns) {
  let low = Infinity, high = -Infinity;
  for (const value of columns.flat()) {
    if (value !== null) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  if (low > high) return [0, 1];
  const room = Math.abs(low) * 0.1 || 1;
  return high - low > Math.abs(low) * 1e-12 ? [low, high] : [low - room, high + room];
}

export class Graph {
  #canvas = make("canvas");
  #cursor = make("div", "cursor");
  #base = make("span", "base");
  #scene = null;
  #at = null;
  #width = 0;
  #pen = this.#canvas.getContext("2d");
  #y = null;
  element = make("div", "graph", this.#canvas, this.#base, this.#cursor);

  constructor(xName) {
    this.element.append(make("span", "axis", xName));
    this.#base.hidden = true;
    graphs.set(this.element, this);
    resizing.observe(this.element);
    this.point(null);
  }

  dispose() {
    resizing.unobserve(this.element);
  }

  // The scene has `first` and `last` on x, the `columns` that y must cover, and `paint()`.
  show(scene) {
    this.#scene = scene;
    this.redraw();
  }

  point(x) {
    this.#at = x;
    this.#cursor.hidden = !this.#covers(x);
    if (this.#covers(x)) this.#cursor.style.left = `${this.#x(x)}px`;
  }

  // Puts a child element over a dot, or hides it.
  place(element, dot) {
    element.hidden = !dot || !this.#covers(dot.x);
    if (element.hidden) return;
    const top = clamp(this.#y(dot.y), 0, this.element.clientHeight - BOTTOM);
    Object.assign(element.style, { left: `${this.#x(dot.x)}px`, top: `${top}px` });
  }

  // Which dot is closest to the pointer on the screen, or -1.
  nearest({ clientX, clientY }, xs, ys) {
    if (!this.#y) return -1;
    const { left, top } = this.element.getBoundingClientRect();
    const away = (x, i) => Math.hypot(left + this.#x(x) - clientX, top + this.#y(ys[i]) - clientY);
    const distances = xs.map(away);
    return distances.indexOf(Math.min(...distances));
  }

  xOf(event) {
    if (!this.#scene) return 0;
    const { first, last } = this.#scene;
    const left = event.clientX - this.element.getBoundingClientRect().left - LEFT;
    return Math.round(first + clamp(left / (this.#width - LEFT - RIGHT), 0, 1) * (last - first));
  }

  redraw() {
    const { clientWidth: width, clientHeight: height } = this.element;
    if (!this.#scene || !width) return;
    this.#width = width;
    this.#canvas.width = Math.round(width * devicePixelRatio);
    this.#canvas.height = Math.round(height * devicePixelRatio);
    this.#pen.scale(devicePixelRatio, devicePixelRatio);
    const [low, high] = extent(this.#scene.columns);
    const share = (value) => (value / 2 - low / 2) / (high / 2 - low / 2);
    this.#y = (value) => height - BOTTOM - share(value) * (height - TOP - BOTTOM);
    this.#axes(ticks(low, high, height > 100 ? 5 : 4), height);
    this.#scene.paint();
    this.point(this.#at);
  }

  // `stepped` holds each value until the next, as suits whole numbers and rewards.
  line(xs, ys, name, { stepped = false, width = 1.3 } = {}) {
    const pen = this.#start(name, 1);
    pen.lineWidth = width;
    ys.forEach((y, i) => {
      if (y === null) return;
      const [left, top] = [this.#x(xs[i]), this.#y(y)];
      if ((ys[i - 1] ?? null) !== null) {
        if (stepped) pen.lineTo(left, this.#y(ys[i - 1]));
        pen.lineTo(left, top);
      } else {
        if ((ys[i + 1] ?? null) === null) pen.fillRect(left - 1.5, top - 1.5, 3, 3);
        pen.moveTo(left, top);
      }
    });
    pen.stroke();
  }

  // Each x covers the values from its low to its high, up to the next x.
  band(xs, lows, highs, name, opacity) {
    const pen = this.#start(name, opacity);
    lows.forEach((low, i) => {
      if (low === null) return;
      const [left, top] = [this.#x(xs[i]), this.#y(highs[i])];
      const right = this.#x(xs[i + 1] ?? this.#scene.last);
      pen.rect(left, top - 0.6, Math.max(right - left, 1), this.#y(low) - top + 1.2);
    });
    pen.fill();
  }

  dots(xs, ys, name, opacity) {
    const pen = this.#start(name, opacity);
    const radius = xs.length > 600 ? 1.3 : xs.length > 60 ? 1.8 : 2.8;
    ys.forEach((y, i) => {
      if (y === null) return;
      pen.moveTo(this.#x(xs[i]), this.#y(y));
      pen.arc(this.#x(xs[i]), this.#y(y), radius, 0, 2 * Math.PI);
    });
    pen.fill();
  }

  // Flags the places that hold a NaN or an infinity. Each of `starts` also gets a line down the
  // plot, unless so many lines would hide it.
  marks(xs, starts = xs) {
    const pen = this.#start("bad", 1);
    const lefts = (all) => all.filter((x) => this.#covers(x)).map((x) => this.#x(x));
    for (const left of lefts(xs)) pen.rect(left - 2.5, 0, 5, 5);
    const lines = lefts(starts);
    for (const left of lines.length * MARK_ROOM < this.#width ? lines : []) {
      pen.rect(left - 0.5, 0, 1, this.element.clientHeight - BOTTOM);
    }
    pen.fill();
  }

  #covers(x) {
    return x !== null && this.#y !== null && x >= this.#scene.first && x <= this.#scene.last;
  }

  #start(name, opacity) {
    const style = colour(name);
    this.#pen.beginPath();
    const settings = { strokeStyle: style, fillStyle: style, globalAlpha: opacity };
    return Object.assign(this.#pen, settings, { lineJoin: "round" });
  }

  #x(value) {
    const { first, last } = this.#scene;
    const share = last > first ? (value - first) / (last - first) : 0.5;
    return LEFT + share * (this.#width - LEFT - RIGHT);
  }

  #axes(levels, height) {
    const pen = this.#start("grid", 1);
    for (const level of levels) {
      pen.fillRect(LEFT, Math.round(this.#y(level)), this.#width - LEFT - RIGHT, 1);
    }
    this.#start("muted", 1);
    pen.font = `10px ${getComputedStyle(document.body).fontFamily}`;
    pen.textAlign = "right";
    const base = levels.length > 1 ? baseOf(levels) : 0;
    showIfAny(this.#base, base ? `${Number(base.toPrecision(15))} +` : "");
    for (const level of levels) {
      const text = label(base ? Number((level - base).toPrecision(3)) : level);
      pen.fillText(text, LEFT - 7, this.#y(level) + 4, LEFT - 8);
    }
    pen.textAlign = "center";
    const { first, last } = this.#scene;
    for (const tick of ticks(first, last, Math.ceil(this.#width / 90), 1)) {
      const half = pen.measureText(count(tick)).width / 2;
      const middle = clamp(this.#x(tick), LEFT - 3 + half, this.#width - half);
      pen.fillText(count(tick), middle, height - 5);
    }
  }
}
