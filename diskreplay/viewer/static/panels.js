// One panel for each field. `prepare(step, window)` fetches what a step needs, and returns a
// function that paints it, so that the player can paint them all at once.

import { Answers } from "./answers.js";
import { button, count, make, onEnter, setText, showIfAny } from "./common.js";
import { Graph } from "./graph.js";
import { change, view } from "./view.js";

const isOf = (name) => (entry) => entry.slice(0, entry.lastIndexOf(":")) === name;

// Some lists in the view hold a FIELD:VALUE for each field that is not shown in the usual way.
const setting = (list, name) => view[list].find(isOf(name))?.split(":").at(-1);

function set(list, name, value) {
  const others = view[list].filter((entry) => !isOf(name)(entry));
  change({ [list]: value ? [...others, `${name}:${value}`] : others });
}

// Turns a field's plot to the page that holds one of its lines.
export function showLine({ name, page }, line) {
  set("line", name, line - (line % page));
}

// As the server takes a range, or null if the text is not one.
function rangeIn(text) {
  const ends = text.trim().split(/\s*to\s*|\s+/).map((end) => (end ? Number(end) : NaN));
  const isRange = ends.length === 2 && ends.every(Number.isFinite) && ends[0] !== ends[1];
  return isRange ? ends.join(" to ") : null;
}

class Panel {
  odd = null;

  // `actions` has `seek(step)`, and `visitOdd(name)`, which goes to a field's next NaN.
  constructor(field, actions) {
    this.field = field;
    this.warning = button("warning", "", () => actions.visitOdd(field.name));
    this.warning.hidden = true;
  }

  bind(key, field, signal) {
    this.field = field;
    this.answers = new Answers({ key, field: field.name }, field, signal);
  }

  // `found` tells of the field's NaN and infinities, if it has any.
  flag(found) {
    this.odd = found;
    showIfAny(this.warning, found ? `${count(found.count)} NaN or infinite` : "");
  }

  dispose() {}

  heading(tag) {
    const { name, type, kind, can_switch } = this.field;
    const parts = [make(tag, "", name), make("span", "type muted", type), this.warning];
    if (!can_switch) return parts;
    const flip = () => {
      const others = view.switch.filter((other) => other !== name);
      change({ switch: view.switch.includes(name) ? others : [...others, name] });
    };
    const other = kind === "plot" ? "picture" : "plot";
    return [...parts, button("switch", `as ${other}`, flip, `Show ${name} as a ${other}`)];
  }

  // Only observations go on to the final one.
  lacks(step) {
    return step >= this.field.length;
  }
}

class CameraPanel extends Panel {
  constructor(field, actions) {
    super(field, actions);
    const { width, height, name } = field;
    this.canvas = make("canvas", height < 256 ? "small" : "");
    Object.assign(this.canvas, { width, height, role: "img", ariaLabel: name });
    this.image = new ImageData(width, height);
    this.note = make("span", "muted");
    this.range = Object.assign(make("input", "range"), {
      type: "text",
      ariaLabel: `Range of ${name}`,
      title: "The values that are black and white. Empty the box for the usual range.",
      hidden: true,
    });
    this.range.oninput = () => this.range.setCustomValidity("");
    onEnter(this.range, () => this.#takeRange());
    const caption = make("figcaption", "", ...this.heading("b"), this.note, this.range);
    this.element = make("figure", "", this.canvas, caption);
    this.element.style.setProperty("--aspect", width / height);
  }

  async prepare(step) {
    const { width, height, depth, note } = this.field;
    const pen = this.canvas.getContext("2d");
    if (this.lacks(step)) return () => pen.clearRect(0, 0, width, height);
    const range = rangeIn(setting("range", this.field.name) ?? "");
    const [bytes, place] = await this.answers.block("frames", step, range ? { range } : {});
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
      pen.putImageData(this.image, 0, 0);
      showIfAny(this.note, note);
      this.#showRange(range);
    };
  }

  #showRange(chosen) {
    const usual = this.field.range?.map((end) => Number(end.toPrecision(5))).join(" to ");
    this.range.hidden = !(chosen ?? usual);
    if (this.range !== document.activeElement) this.range.value = chosen ?? usual ?? "";
  }

  #takeRange() {
    const range = rangeIn(this.range.value);
    const isValid = range || !this.range.value.trim();
    this.range.setCustomValidity(isValid ? "" : "Give two different numbers, as in 0 to 5000.");
    if (!this.range.reportValidity()) return;
    this.range.blur();
    set("range", this.field.name, range);
  }
}

class TextPanel extends Panel {
  constructor(field, actions) {
    super(field, actions);
    this.text = make("p", "stored");
    this.element = make("section", "panel", make("header", "", ...this.heading("h3")), this.text);
  }

  async prepare(step) {
    const [texts, place] = this.lacks(step) ? [[""], 0] : await this.answers.block("texts", step);
    return () => {
      if (this.text.textContent === texts[place]) return;
      setText(this.text, texts[place]);
      // It only grows, so that the plots below hold still during play.
      this.text.style.minHeight = `${this.text.offsetHeight}px`;
    };
  }
}

class PlotPanel extends Panel {
  graph = new Graph("step");
  values = make("div", "values");
  range = make("span", "muted push");

  constructor(field, actions) {
    super(field, actions);
    const header = make("header", "", ...this.heading("h3"), this.values);
    if (field.lines > field.page) header.append(...this.#pager());
    const kind = field.lines > 1 ? "panel wide" : "panel";
    this.element = make("section", kind, header, this.graph.element);
    const area = this.graph.element;
    const seek = (event) => actions.seek(this.graph.xOf(event));
    area.onpointerdown = (event) => {
      area.setPointerCapture(event.pointerId);
      if (event.pointerType !== "touch") seek(event); // A finger may have come to scroll.
    };
    area.onpointermove = area.onpointerup = (event) => {
      if (area.hasPointerCapture(event.pointerId)) seek(event);
    };
  }

  flag(found) {
    super.flag(found);
    this.graph.redraw();
  }

  dispose() {
    this.graph.dispose();
  }

  async prepare(step, window) {
    const line = this.#firstLine();
    const [series, [values, place]] = await Promise.all([
      this.answers.fetch("series", { ...window, line }),
      this.lacks(step) ? [[], 0] : this.answers.block("values", step, { line }),
    ]);
    return () => {
      if (series !== this.drawn) this.#draw(series, window, line);
      [...this.values.children].forEach((readout, i) => {
        setText(readout, values[place]?.[i] ?? "–");
        readout.classList.toggle("odd", /nan|inf/.test(readout.textContent));
      });
      this.graph.point(step);
    };
  }

  #firstLine() {
    const line = parseInt(setting("line", this.field.name), 10);
    return line >= 0 && line < this.field.lines ? line : 0;
  }

  #pager() {
    const { lines, page } = this.field;
    const round = Math.ceil(lines / page) * page;
    const turn = (by) => () => showLine(this.field, (this.#firstLine() + by + round) % round);
    const back = button("icon", "‹", turn(-page), "Previous values");
    return [this.range, back, button("icon", "›", turn(page), "Next values")];
  }

  #draw(series, window, line) {
    const { step, low, high, names } = (this.drawn = series);
    const stepped = this.field.name === "reward" || /^(u?int|bool)/.test(this.field.type);
    const paintLine = (values, i) => {
      if (!high) return this.graph.line(step, values, `line-${i}`, { stepped });
      this.graph.band(step, values, high[i], `line-${i}`, low.length > 1 ? 0.55 : 1);
      return this.graph.line(step, values, `line-${i}`, { stepped: true, width: 0.8 });
    };
    const paint = () => {
      low.forEach(paintLine);
      if (this.odd) this.graph.marks(this.odd.marked, this.odd.steps);
    };
    const columns = [...low, ...(high ?? [])];
    this.graph.show({ first: window.start, last: window.stop - 1, columns, paint });
    this.values.replaceChildren(...names.map((name, i) => this.#readout(name, i)));
    const longest = Math.max(...names.map((name) => name.length));
    this.values.style.setProperty("--name", `${longest}ch`);
    setText(this.range, `${line}–${line + low.length - 1} of ${count(this.field.lines)}`);
  }

  #readout(name, i) {
    const readout = make("span");
    readout.style.setProperty("--colour", `var(--line-${i})`);
    if (this.field.lines > 1) readout.dataset.line = name;
    return readout;
  }
}

export function makePanel(field, actions) {
  const Kind = { camera: CameraPanel, text: TextPanel, plot: PlotPanel }[field.kind];
  const panel = new Kind(field, actions);
  panel.element.dataset.field = field.name;
  return panel;
}
