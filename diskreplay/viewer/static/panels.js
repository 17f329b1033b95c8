// The player's panels. `prepare(step, window)` fetches what a step needs and returns a function
// that paints it, so that the player can paint them all at once.

import { ask, button, count, make, setText } from "./common.js";
import { Graph } from "./graph.js";

const KEPT_ANSWERS = 12;

class Panel {
  #answers = new Map();

  constructor(field) {
    this.field = field;
  }

  bind(episode, field, signal) {
    Object.assign(this, { episode, field, signal });
    this.#answers.clear();
  }

  dispose() {}

  heading(tag) {
    return [make(tag, "", this.field.name), " ", make("span", "muted", this.field.type)];
  }

  fetch(route, parameters) {
    const name = route + JSON.stringify(parameters);
    let answer = this.#answers.get(name);
    if (!answer) {
      const { key } = this.episode;
      answer = ask(route, { key, field: this.field.name, ...parameters }, this.signal);
      answer.catch(() => this.#answers.get(name) === answer && this.#answers.delete(name));
    }
    this.#answers.delete(name);
    this.#answers.set(name, answer);
    if (this.#answers.size > KEPT_ANSWERS) this.#answers.delete(this.#answers.keys().next().value);
    return answer;
  }

  // The block of steps that holds `step`, and its place there. The next block is fetched ahead.
  async block(route, step, parameters = {}) {
    const size = this.field.block;
    const start = step - (step % size);
    const block = this.fetch(route, { start, ...parameters });
    const next = { start: start + size, ...parameters };
    if (next.start < this.episode.length && step % size >= (size - 1) / 2) this.fetch(route, next);
    return [await block, step - start];
  }
}

class CameraPanel extends Panel {
  constructor(field) {
    super(field);
    const { width, height, name } = field;
    this.canvas = make("canvas", height < 256 ? "small" : "");
    Object.assign(this.canvas, { width, height, role: "img", ariaLabel: name });
    this.image = new ImageData(width, height);
    this.note = make("span", "muted");
    const caption = make("figcaption", "", ...this.heading("b"), this.note);
    this.element = make("figure", "", this.canvas, caption);
    this.element.style.setProperty("--aspect", width / height);
  }

  async prepare(step) {
    const { width, height, depth, note } = this.field;
    const [bytes, place] = await this.block("frames", step);
    return () => {
      const pixels = this.image.data;
      const next = depth === 3 ? 1 : 0;
      let from = place * width * height * depth;
      for (let to = 0; to < pixels.length; to += 4, from += depth) {
        pixels[to] = bytes[from];
        pixels[to + 1] = bytes[from + next];
        pixels[to + 2] = bytes[from + 2 * next];
        pixels[to + 3] = 255;
      }
      this.canvas.getContext("2d").putImageData(this.image, 0, 0);
      setText(this.note, note && `, ${note}`);
    };
  }
}

class TextPanel extends Panel {
  constructor(field) {
    super(field);
    this.text = make("p", "stored");
    this.element = make("section", "panel", make("header", "", ...this.heading("h3")), this.text);
  }

  async prepare(step) {
    const [texts, place] = await this.block("texts", step);
    return () => {
      setText(this.text, texts[place]);
      // It only grows, so that the plots below hold still during play.
      this.text.style.minHeight = `${this.text.offsetHeight}px`;
    };
  }
}

class PlotPanel extends Panel {
  line = 0;
  graph = new Graph();
  values = make("div", "values");
  warning = make("span", "warning");

  constructor(field, player) {
    super(field);
    const header = make("header", "", ...this.heading("h3"), this.values, this.warning);
    if (field.lines > field.page) header.append(...this.#pager(player));
    const kind = field.lines > 1 ? "panel wide" : "panel";
    this.element = make("section", kind, header, this.graph.element);
    const area = this.graph.element;
    area.onpointerdown = (event) => {
      area.setPointerCapture(event.pointerId);
      player.seek(this.graph.xOf(event));
    };
    area.onpointermove = (event) => {
      if (area.hasPointerCapture(event.pointerId)) player.seek(this.graph.xOf(event));
    };
  }

  dispose() {
    this.graph.dispose();
  }

  async prepare(step, window) {
    const line = this.line;
    const [series, [values, place]] = await Promise.all([
      this.fetch("series", { ...window, line }),
      this.block("values", step, { line }),
    ]);
    return () => {
      if (series !== this.drawn) this.#draw(series, window, line);
      values[place].forEach((value, i) => setText(this.values.children[i], value));
      this.graph.point(step);
    };
  }

  #pager(player) {
    const { lines, page } = this.field;
    const pages = Math.ceil(lines / page);
    const turn = (by) => {
      this.line = ((this.line / page + by + pages) % pages) * page;
      player.repaint();
    };
    this.range = make("span", "muted push");
    const [back, on] = [() => turn(-1), () => turn(1)];
    return [this.range, button("‹", "Previous values", back), button("›", "Next values", on)];
  }

  #draw(series, window, line) {
    const { step, low, high } = (this.drawn = series);
    const stepped = this.field.name === "reward" || /^(u?int|bool)/.test(this.field.type);
    const paintLine = (values, i) => {
      if (!high) return this.graph.line(step, values, `line-${i}`, { stepped });
      this.graph.band(step, values, high[i], `line-${i}`, low.length > 1 ? 0.55 : 1);
      return this.graph.line(step, values, `line-${i}`, { stepped: true, width: 0.8 });
    };
    const [first, last] = [window.start, window.stop - 1];
    const columns = [...low, ...(high ?? [])];
    this.graph.show({ first, last, columns, paint: () => low.forEach(paintLine) });
    this.values.replaceChildren(...low.map((_, i) => this.#readout(line, i)));
    setText(this.warning, series.not_finite ? `${count(series.not_finite)} NaN or infinite` : "");
    if (this.range) {
      setText(this.range, `${line}–${line + low.length - 1} of ${count(this.field.lines)}`);
    }
  }

  #readout(first, i) {
    const readout = make("span");
    readout.style.color = `var(--line-${i})`;
    if (this.field.lines > 1) readout.dataset.line = first + i;
    return readout;
  }
}

export function makePanel(field, player) {
  const Kind = { camera: CameraPanel, text: TextPanel, plot: PlotPanel }[field.kind];
  const panel = new Kind(field, player);
  panel.element.dataset.field = field.name;
  return panel;
}
