// The server's recent answers about one episode, and the blocks of steps that will be needed next.

import { ask } from "./common.js";

const KEPT = 6;

export class Answers {
  #kept = new Map();

  // `length` counts the steps, which come in blocks of `block`. `parameters` go with each request.
  constructor(parameters, { length, block }, signal) {
    Object.assign(this, { parameters, length, size: block, signal });
  }

  fetch(route, parameters) {
    const name = route + JSON.stringify(parameters);
    let answer = this.#kept.get(name);
    if (!answer) {
      answer = ask(route, { ...this.parameters, ...parameters }, this.signal);
      answer.catch(() => this.#kept.get(name) === answer && this.#kept.delete(name));
    }
    this.#kept.delete(name);
    this.#kept.set(name, answer);
    if (this.#kept.size > KEPT) this.#kept.delete(this.#kept.keys().next().value);
    return answer;
  }

  // The block that holds `step`, and its place there. The next block is fetched while this plays.
  async block(route, step, parameters = {}) {
    const start = step - (step % this.size);
    const block = await this.fetch(route, { start, ...parameters });
    const next = start + this.size;
    if (next < this.length) this.fetch(route, { start: next, ...parameters });
    return [block, step - start];
  }
}
