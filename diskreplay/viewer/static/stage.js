// Lays out an episode's panels, and leads to the values that are NaN or infinite.

import { ask, button, byId, count, make, setChildren, showIfAny } from "./common.js";
import { makePanel, showLine } from "./panels.js";

const PANELS_AT_FIRST = 24;
const KINDS = ["camera", "text", "plot"];

const shapeOf = ({ name, type, kind, depth }) => [name, type, kind, depth].join();

export class Stage {
  panels = [];
  #player;
  #episode = null;
  #signal = null;
  #fields = [];
  #limit = PANELS_AT_FIRST;
  #odd = new Map();
  #visited = {}; // The run of NaN that a button last led to.

  constructor(player) {
    this.#player = player;
    byId("more").onclick = () => this.#extend(this.#limit + PANELS_AT_FIRST);
  }

  show(episode, signal) {
    if (episode.ref !== this.#episode?.ref) {
      this.#flag({});
      this.#visited = {};
    }
    [this.#episode, this.#signal] = [episode, signal];
    this.#fields = KINDS.flatMap((kind) => episode.panels.filter((field) => field.kind === kind));
    this.#arrange();
  }

  // It reads every field, so the player asks for it once the first step is on the screen.
  async search() {
    const episode = this.#episode;
    const found = await ask("not_finite", { key: episode.key }, this.#signal).catch((e) => e);
    if (episode !== this.#episode || found.name === "AbortError") return;
    if (found instanceof Error) this.#flag({}, `Could not search for NaN: ${found.message}`);
    else this.#flag(found);
  }

  #extend(limit) {
    this.#limit = limit;
    this.#arrange();
    return this.#player.repaint();
  }

  #arrange() {
    const fields = this.#fields.slice(0, this.#limit);
    const old = new Map(this.panels.map((panel) => [shapeOf(panel.field), panel]));
    const actions = { seek: (to) => this.#player.seek(to), visitOdd: (of) => this.#visitOdd(of) };
    const panels = fields.map((field) => old.get(shapeOf(field)) ?? makePanel(field, actions));
    for (const panel of this.panels) if (!panels.includes(panel)) panel.dispose();
    panels.forEach((panel, i) => {
      panel.bind(this.#episode.key, fields[i], this.#signal);
      panel.flag(this.#odd.get(fields[i].name));
    });
    const isAsBefore = panels.length === old.size && panels.every((p, i) => p === this.panels[i]);
    this.panels = panels;
    if (!isAsBefore) this.#lay();
    const rest = this.#fields.length - fields.length;
    showIfAny(byId("more"), rest ? `Show more fields (${count(rest)} left)` : "");
  }

  // A panel's switch keeps the focus, though the panel is a new one.
  #lay() {
    const switched = document.activeElement.closest(".switch")?.closest("[data-field]");
    const elements = this.panels.map((panel) => panel.element);
    byId("cameras").replaceChildren(...elements.filter((each) => each.matches("figure")));
    byId("panels").replaceChildren(...elements.filter((each) => !each.matches("figure")));
    const twin = elements.find((each) => each.dataset.field === switched?.dataset.field);
    twin?.querySelector(".switch")?.focus();
  }

  #flag(found, note = "") {
    this.#odd = new Map(Object.entries(found));
    for (const panel of this.panels) panel.flag(this.#odd.get(panel.field.name));
    const entry = ([name, odd]) => {
      if (!odd) return make("span", "muted", `${name} is too large to search for NaN.`);
      const text = `${name}: ${count(odd.count)} NaN or infinite`;
      return button("warning", text, () => this.#visitOdd(name));
    };
    const entries = note ? [make("span", "muted", note)] : [...this.#odd].map(entry);
    setChildren(byId("not-finite"), ...entries);
  }

  async #visitOdd(name) {
    const { steps, lines } = this.#odd.get(name);
    const { step } = this.#player;
    const isThere = this.#visited.name === name && steps[this.#visited.run] === step;
    const ahead = Math.max(steps.findIndex((start) => start >= step), 0);
    const next = isThere ? (this.#visited.run + 1) % steps.length : ahead;
    this.#visited = { name, run: next };
    const at = this.#fields.findIndex((field) => field.name === name);
    if (this.#fields[at].kind === "plot") showLine(this.#fields[at], lines[next]);
    this.#player.pause();
    this.#player.seek(steps[next]);
    await (at < this.#limit ? this.#player.repaint() : this.#extend(at + 1));
    this.panels[at]?.element.scrollIntoView({ block: "nearest" });
  }
}
