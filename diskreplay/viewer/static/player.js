// Plays the open episode. It owns the time cursor that all panels share.

import { Answers } from "./answers.js";
import {
  ask, byId, clamp, count, isSame, onEnter, serially, setText, showIfAny,
} from "./common.js";
import { showFacts, showNameAlone } from "./facts.js";
import { Stage } from "./stage.js";
import { change, openEpisode, openRef, partsOf, record, view, watch } from "./view.js";

const NARROWEST_WINDOW = 8;

const OTHER_STORE = "This address was made for another store of the same name, so its episode " +
  "and step may not be the ones that were meant.";

const whole = (text) => (/^\d+$/.test(text) ? Number(text) : null);
const announce = (name, detail) => dispatchEvent(new CustomEvent(name, { detail }));

// A box that has the focus follows too, until the reader types in it.
function showNumber(input, text) {
  const hasFocus = input === document.activeElement;
  if (hasFocus && input.value !== input.dataset.shown) return;
  input.dataset.shown = text;
  if (input.value === text) return;
  input.value = text;
  if (hasFocus) input.select();
}

class Player {
  step = 0;
  #episode = null;
  #stage = new Stage(this);
  #ids = null;
  #requests = new AbortController();
  #openings = 0;
  #hasAsked = false; // Until then, the page says that there are no episodes.
  #recordedStep = 0; // The number, in `#episode`, of the step that the view names.
  #windowStart = 0;
  #playing = null;
  #isStale = false; // Its values may have changed during play, which a reload would hold up.
  #load = serially(() => this.#fetch());
  // One painting at a time: a quick drag skips the steps that it has already passed.
  repaint = serially(() => this.#paint());

  constructor() {
    byId("play").onclick = () => this.toggle();
    byId("seek").oninput = ({ target }) => this.seek(target.valueAsNumber);
    byId("zoom-in").onclick = () => this.zoom(0.5);
    byId("zoom-out").onclick = () => this.zoom(2);
    byId("speed").onchange = ({ target }) => change({ speed: target.value });
    this.#takeTyped(byId("step-number"), (step) => this.#seekTyped(step));
    this.#takeTyped(byId("step-id"), (id) => change({ step_id: String(id), final: "" }));
    watch(["store", "episode", "step_id", "step", "final", "uid"], () => this.#open());
    watch(["switch"], this.#load);
    watch(["zoom", "line", "range"], this.repaint);
    watch(["speed"], () => (byId("speed").value = view.speed));
    byId("speed").value = view.speed;
  }

  get lastStep() {
    return (this.#episode?.length ?? 1) - 1;
  }

  // The episode may have grown, lost its oldest steps, or had its values updated.
  update({ limit } = {}) {
    if (!this.#hasAsked) showNameAlone(limit ? "No episode matches" : "No episodes yet");
    this.#load();
  }

  // Opens an episode for a reader who wants to see it now. A narrow page has the player below.
  present(ref) {
    openEpisode(ref);
    byId("player").scrollIntoView({ block: "start" });
  }

  seek(step) {
    if (!this.#episode) return;
    this.step = clamp(step, 0, this.#rows - 1);
    showIfAny(byId("step-note"), "");
    this.repaint();
  }

  zoom(factor) {
    if (!this.#episode) return;
    const span = Math.max(Math.round(this.#span * factor), NARROWEST_WINDOW);
    this.#windowStart = this.step - Math.floor(span / 2);
    change({ zoom: span < this.#rows ? String(span) : "" });
  }

  toggle() {
    if (this.#playing) this.pause();
    else if (this.#episode) this.#play();
  }

  pause() {
    this.#playing = null;
    setText(byId("play"), "Play");
    if (this.#isStale) this.#load();
  }

  // The steps, and the final observation if there is one.
  get #rows() {
    return Math.max(this.#episode.length, ...this.#episode.panels.map((field) => field.length));
  }

  get #span() {
    return Math.min(Math.max(whole(view.zoom) ?? Infinity, NARROWEST_WINDOW), this.#rows);
  }

  #takeTyped(input, go) {
    input.onfocus = () => this.pause();
    input.onblur = this.repaint;
    onEnter(input, () => {
      const number = whole(input.value.replace(/[\s,]/g, ""));
      const refusal = `“${input.value}” is not a step. Type a whole number, such as 0.`;
      if (number === null) return showIfAny(byId("step-note"), refusal);
      go(number);
      byId("play").focus();
    });
  }

  #seekTyped(step) {
    this.seek(step);
    const nearest = `This episode has no step ${count(step)}, so this is its last one.`;
    if (step > this.step) showIfAny(byId("step-note"), nearest);
  }

  #open() {
    this.pause();
    this.#requests.abort();
    this.#openings += 1;
    [this.#episode, this.step, this.#recordedStep] = [null, 0, 0];
    showIfAny(byId("step-note"), "");
    showIfAny(byId("store-note"), "");
    byId("player").ariaBusy = Boolean(view.episode);
    this.#load();
  }

  async #fetch() {
    if (!view.episode) return;
    if (!this.#hasAsked) showNameAlone(`Opening episode ${view.episode}…`);
    [this.#hasAsked, this.#isStale] = [true, false];
    const [openings, before, { step_id, step, final }] = [this.#openings, this.#recordedStep, view];
    const query = { id: openRef(), switch: view.switch, step_id };
    const answer = await ask("episode", query).catch((error) => error);
    if (openings !== this.#openings) return;
    if (answer instanceof Error) return this.#close(answer);
    if (answer.ref !== openRef()) return change(partsOf(answer.ref));
    if (view.uid && view.uid !== answer.uid) showIfAny(byId("store-note"), OTHER_STORE);
    record({ uid: answer.uid });
    const { step: found = whole(step) ?? 0, has_step = true, ...episode } = answer;
    this.#isStale = Boolean(this.#playing) && isSame(episode, this.#episode);
    if (this.#isStale) return announce("episode", this.#episode); // So that new labels show.
    const nearest = `This episode has no step with id ${step_id}, so this is the nearest one.`;
    if (!has_step) showIfAny(byId("step-note"), nearest);
    await this.#adopt(episode, found + (final && has_step ? 1 : 0) - before);
  }

  // `shift` is how far the steps' numbers have moved.
  async #adopt(episode, shift) {
    this.#requests.abort();
    const { signal } = (this.#requests = new AbortController());
    const { key, length, id_block: block } = (this.#episode = episode);
    this.#ids = new Answers({ key }, { length, block }, signal);
    this.#recordedStep += shift;
    this.step = clamp(this.step + shift, 0, this.#rows - 1);
    byId("seek").max = this.#rows - 1;
    byId("controls").hidden = byId("stage").hidden = false;
    showFacts(episode);
    announce("episode", episode);
    this.#stage.show(episode, signal);
    await this.repaint();
    await this.#stage.search();
  }

  #close(error) {
    this.pause();
    this.#episode = null;
    announce("episode", null);
    byId("player").ariaBusy = false;
    showNameAlone(`Episode ${view.episode}`);
    showIfAny(byId("player-problem"), `It cannot be shown: ${error.message}.`);
    showIfAny(byId("step-note"), "");
    byId("controls").hidden = byId("stage").hidden = true;
    delete byId("player").dataset.episode;
  }

  async #paint() {
    if (!this.#episode) return;
    const [episode, step, window] = [this.#episode, this.step, this.#window()];
    const { panels } = this.#stage;
    const [ids, ...results] = await Promise.allSettled([
      this.#ids.block("steps", Math.min(step, this.lastStep)),
      ...panels.map((panel) => panel.prepare(step, window)),
    ]);
    if (episode !== this.#episode) return;
    // A panel that cannot show this step must not go on showing another.
    results.forEach(({ value: paint }, i) => {
      panels[i].element.style.visibility = paint ? "" : "hidden";
      paint?.();
    });
    byId("player").ariaBusy = false;
    const error = [ids, ...results].find((result) => result.reason)?.reason;
    showIfAny(byId("player-problem"), error?.message ?? "");
    if (error) this.pause();
    const [block, place] = ids.value ?? [];
    if (block) this.#showStep(step, String(block[place]));
  }

  #showStep(step, id) {
    const isFinal = step > this.lastStep;
    showNumber(byId("step-number"), String(step));
    showNumber(byId("step-id"), isFinal ? "" : id);
    byId("step-number").style.setProperty("--digits", String(this.#rows).length);
    byId("step-id").style.setProperty("--digits", String(this.#episode.last_id).length);
    setText(byId("last-step"), `/ ${count(this.lastStep)}`);
    byId("final").hidden = !isFinal;
    byId("id-label").hidden = isFinal;
    byId("seek").value = this.step;
    byId("zoom-out").ariaDisabled = this.#span === this.#rows;
    byId("zoom-in").ariaDisabled = this.#span <= NARROWEST_WINDOW;
    Object.assign(byId("player").dataset, { episode: this.#episode.id, step });
    announce("step", step);
    this.#recordedStep = step;
    record({ step_id: id, step: "", final: isFinal ? "1" : "" });
  }

  // The steps that the plots cover. It moves on when the cursor leaves it.
  #window() {
    const span = this.#span;
    const isLeft = this.step < this.#windowStart || this.step >= this.#windowStart + span;
    const start = isLeft ? this.step - Math.floor(span / 4) : this.#windowStart;
    this.#windowStart = clamp(start, 0, this.#rows - span);
    return { start: this.#windowStart, stop: this.#windowStart + span };
  }

  async #play() {
    const playing = (this.#playing = {});
    setText(byId("play"), "Pause");
    this.seek(this.step < this.lastStep ? this.step : 0);
    let [before, due] = [performance.now(), 0];
    for (;;) {
      await new Promise(requestAnimationFrame);
      if (this.#playing !== playing) return;
      const now = performance.now();
      // After a slow read, go on from where we were and skip nothing much.
      due += (Math.min(now - before, 100) / 1000) * (whole(view.speed) || 30);
      before = now;
      if (due < 1) continue;
      this.step = Math.min(this.step + Math.floor(due), this.#rows - 1);
      due %= 1;
      if (this.step === this.#rows - 1 && this.#episode.ended !== "open") this.pause();
      await this.repaint();
    }
  }
}

export const player = new Player();
