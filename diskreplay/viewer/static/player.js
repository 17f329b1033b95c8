// Plays one episode. It owns the time cursor that all panels share.

import { ask, byId, clamp, count, setText, showIfAny } from "./common.js";
import { makePanel } from "./panels.js";

const PANELS_AT_FIRST = 24;
const NARROWEST_WINDOW = 8;
const KINDS = ["camera", "text", "plot"];

export class Player {
  id = null;
  step = 0;
  #episode = null;
  #panels = [];
  #shape = "";
  #panelLimit = PANELS_AT_FIRST;
  #requests = new AbortController();
  #asked = 0;
  #loading = Promise.resolve();
  #window = null; // The steps that the plots cover, when zoomed in.
  #playing = null;
  #painting = null;
  #isStale = false;

  constructor(onRest) {
    this.onRest = onRest;
    byId("play").onclick = () => this.toggle();
    byId("seek").oninput = ({ target }) => this.seek(target.valueAsNumber);
    byId("zoom-in").onclick = () => this.zoom(0.5);
    byId("zoom-out").onclick = () => this.zoom(2);
    byId("more").onclick = () => {
      this.#panelLimit += PANELS_AT_FIRST;
      this.#adopt(this.#episode);
    };
  }

  open(id, step) {
    this.#stop();
    this.#requests.abort();
    [this.id, this.step, this.#window, this.#episode] = [id, step, null, null];
    this.#loading = this.#load();
  }

  // The episode may have grown, lost its oldest steps, or had its values updated.
  // A slow load is never cut short by the next, or a busy writer could keep it from finishing.
  follow() {
    const next = this.#loading.then(() => {
      if (this.#loading === next) return this.#load();
    });
    this.#loading = next;
  }

  async #load() {
    const asked = ++this.#asked;
    try {
      const episode = await ask("episode", { id: this.id });
      const isSame = JSON.stringify(episode) === JSON.stringify(this.#episode);
      if (asked === this.#asked && !(isSame && this.#playing)) await this.#adopt(episode);
    } catch (error) {
      if (asked === this.#asked) this.#close(error);
    }
  }

  seek(step) {
    if (!this.#episode) return;
    this.step = clamp(step, 0, this.#episode.length - 1);
    this.repaint();
  }

  zoom(factor) {
    if (!this.#episode) return;
    const { start, stop } = this.#visible();
    const span = Math.max(Math.round((stop - start) * factor), NARROWEST_WINDOW);
    this.#window = { start: this.step - Math.floor(span / 2), span };
    if (span >= this.#episode.length) this.#window = null;
    this.repaint();
  }

  toggle() {
    if (this.#playing) {
      this.#stop();
      this.onRest();
    } else if (this.#episode) {
      this.#play();
    }
  }

  // One painting at a time: a quick drag skips the steps that it has already passed.
  repaint() {
    this.#isStale = true;
    this.#painting ??= this.#paintWhileStale().finally(() => (this.#painting = null));
    return this.#painting;
  }

  async #paintWhileStale() {
    while (this.#isStale && this.#episode) {
      this.#isStale = false;
      const [episode, step, window] = [this.#episode, this.step, this.#visible()];
      const panels = this.#panels;
      const results = await Promise.allSettled(panels.map((p) => p.prepare(step, window)));
      if (episode !== this.#episode) continue;
      // A panel that cannot show this step must not go on showing another.
      results.forEach(({ value: paint }, i) => {
        panels[i].element.style.visibility = paint ? "" : "hidden";
        paint?.();
      });
      this.#showStep(step, window, results.find((result) => result.reason)?.reason);
    }
  }

  #showStep(step, window, error) {
    const { id, length } = this.#episode;
    const last = count(length - 1);
    setText(byId("step"), `step ${count(step).padStart(last.length)} / ${last}`);
    byId("seek").value = this.step;
    byId("zoom-out").disabled = !this.#window;
    byId("zoom-in").disabled = window.stop - window.start <= NARROWEST_WINDOW;
    Object.assign(byId("player").dataset, { episode: id, step });
    showIfAny(byId("player-problem"), error?.message ?? "");
    if (error) this.#stop();
    if (!this.#playing) this.onRest();
  }

  #visible() {
    const { length } = this.#episode;
    const window = this.#window;
    if (!window || window.span >= length) return { start: 0, stop: length };
    if (this.step < window.start || this.step >= window.start + window.span) {
      window.start = this.step - Math.floor(window.span / 4);
    }
    window.start = clamp(window.start, 0, length - window.span);
    return { start: window.start, stop: window.start + window.span };
  }

  async #play() {
    const playing = (this.#playing = {});
    const isAtEnd = () => this.step >= this.#episode.length - 1;
    setText(byId("play"), "Pause");
    if (isAtEnd()) this.seek(0);
    let [before, due] = [performance.now(), 0];
    for (;;) {
      await new Promise(requestAnimationFrame);
      if (this.#playing !== playing) return;
      const now = performance.now();
      // After a slow read, go on from where we were and skip nothing much.
      due += (Math.min(now - before, 100) / 1000) * byId("speed").value;
      before = now;
      if (due < 1) continue;
      this.seek(this.step + Math.floor(due));
      due %= 1;
      if (isAtEnd() && this.#episode.ended !== "open") this.#stop();
      await this.#painting;
    }
  }

  #stop() {
    this.#playing = null;
    setText(byId("play"), "Play");
  }

  #adopt(episode) {
    this.#requests.abort();
    this.#requests = new AbortController();
    this.#episode = episode;
    const fields = KINDS.flatMap((kind) => episode.panels.filter((field) => field.kind === kind));
    const shown = fields.slice(0, this.#panelLimit);
    this.#arrange(shown);
    this.#panels.forEach((panel, i) => panel.bind(episode, shown[i], this.#requests.signal));
    const rest = fields.length - shown.length;
    showIfAny(byId("more"), rest ? `Show more fields (${count(rest)} left)` : "");
    this.#describe(episode);
    this.step = clamp(this.step, 0, episode.length - 1);
    return this.repaint();
  }

  #arrange(fields) {
    const shape = JSON.stringify(fields.map(({ name, type }) => [name, type]));
    if (shape === this.#shape) return;
    this.#shape = shape;
    for (const panel of this.#panels) panel.dispose();
    this.#panels = fields.map((field) => makePanel(field, this));
    byId("cameras").replaceChildren();
    byId("panels").replaceChildren();
    for (const { field, element } of this.#panels) {
      byId(field.kind === "camera" ? "cameras" : "panels").append(element);
    }
  }

  #describe(episode) {
    const facts = [
      `${count(episode.length)} ${episode.length === 1 ? "step" : "steps"}`,
      episode.return && `return ${episode.return}`,
      episode.ended,
      episode.stream && `stream ${episode.stream}`,
      episode.store,
    ];
    setText(byId("episode-name"), `Episode ${episode.id}`);
    setText(byId("episode-facts"), facts.filter(Boolean).join(" · "));
    setText(byId("metadata"), episode.metadata);
    byId("about").hidden = !episode.metadata;
    byId("seek").max = episode.length - 1;
    byId("controls").hidden = byId("stage").hidden = false;
  }

  #close(error) {
    this.#stop();
    this.#episode = null;
    setText(byId("episode-name"), `Episode ${this.id}`);
    setText(byId("episode-facts"), "");
    const gone = "This episode is not in the store. It may have been evicted or deleted.";
    showIfAny(byId("player-problem"), error.isGone ? gone : error.message);
    byId("controls").hidden = byId("stage").hidden = true;
    delete byId("player").dataset.episode;
  }
}
