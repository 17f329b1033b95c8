// The steps that the reviewer has chosen to keep or to label, between two points that drag.

import { clamp, count, make, setText } from "./common.js";
import { lane, place, stepsBefore } from "./marks.js";
import { player } from "./player.js";

export class Range {
  start = 0;
  stop = 0;
  #episode = null;
  #band = make("div", "band", this.#point("start"), this.#point("stop"));
  element = lane("range", this.#band);

  // A range holds for as long as the episode's steps stay the same.
  follow(episode) {
    const isNew = episode.key !== this.#episode?.key;
    this.#episode = episode;
    if (isNew) this.#set(0, episode.length);
  }

  // Either point sends the other to its end of the episode, if it would pass it.
  startAt(step) {
    const start = Math.min(step, this.#episode.length - 1);
    this.#set(start, start < this.stop ? this.stop : this.#episode.length);
  }

  endAt(step) {
    this.#set(step >= this.start ? this.start : 0, Math.min(step + 1, this.#episode.length));
  }

  // The server refuses these if the episode has changed meanwhile.
  get parameters() {
    const { episode, length, last_id } = this.#episode;
    return { episode, length, last_id, start: this.start, stop: this.stop };
  }

  #set(start, stop) {
    Object.assign(this, { start, stop });
    place(this.#band, start, stop);
    const heading = this.element.firstChild;
    heading.title = `steps ${count(start)}–${count(stop - 1)}`;
    setText(heading, heading.title);
  }

  #point(end) {
    const point = make("div", `point ${end}`);
    point.title = end === "start" ? "The range's first step (i)" : "The range's last step (o)";
    point.onclick = (event) => event.stopPropagation();
    point.onpointerdown = (event) => point.setPointerCapture(event.pointerId);
    point.onpointermove = (event) => {
      if (!point.hasPointerCapture(event.pointerId)) return;
      const at = Math.round(stepsBefore(event, this.#band.parentElement));
      if (end === "start") this.#set(clamp(at, 0, this.stop - 1), this.stop);
      else this.#set(this.start, clamp(at, this.start + 1, this.#episode.length));
      player.pause();
      player.seek(end === "start" ? this.start : this.stop - 1);
    };
    return point;
  }
}
