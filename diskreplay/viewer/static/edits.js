// Sends edits in the order in which they were made, and says what became of each.

import { ask, byId, make, queryOf, setText, showIfAny } from "./common.js";
import { player } from "./player.js";
import { table } from "./table.js";

const POLL_MS = 2000;

export const secret = new URLSearchParams(location.search).get("secret");

function notice(id, className, role) {
  return Object.assign(make("p", className), { id, role, hidden: true });
}

async function post(name, parameters = {}) {
  const request = { method: "POST", headers: { "X-Secret": secret }, body: queryOf(parameters) };
  const response = await fetch(`edit/${name}`, request).catch(() => {
    throw new Error("the viewer does not answer");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

export class Edits {
  isAllowed = false;
  outcome = Object.assign(make("span", "muted"), { id: "edit-outcome", role: "status" });
  #obstacle = notice("edit-obstacle", "caution banner", "status");
  #failure = notice("edit-failure", "problem banner", "alert");
  #queue = Promise.resolve();
  #onStatus;

  constructor(onStatus) {
    this.#onStatus = onStatus;
    byId("warnings").after(this.#obstacle, this.#failure);
    this.#poll();
  }

  // Gives the server's answer, or null if the edit failed.
  send(name, parameters = {}) {
    showIfAny(this.#failure, "");
    setText(this.outcome, "Saving…");
    return this.#inTurn(() => this.#save(name, parameters));
  }

  #inTurn(work) {
    return (this.#queue = this.#queue.then(work));
  }

  async #save(name, parameters) {
    const answer = await post(name, parameters).catch((error) => error);
    if (answer instanceof Error) {
      const what = name === "undo" ? "The undo" : `The edit of episode ${parameters.episode}`;
      showIfAny(this.#failure, `${what} failed: ${answer.message}.`);
      setText(this.outcome, "");
      this.#failure.scrollIntoView({ block: "nearest" });
      return null;
    }
    this.#show(answer);
    setText(this.outcome, `${name === "undo" ? "Undone" : "Saved"}: ${answer.summary}`);
    player.update();
    ask("summary").then((summary) => table.update(summary), () => {});
    return answer;
  }

  async #poll() {
    const refused = (error) => ({ obstacle: `No edit is possible: ${error.message}`, undo: "" });
    if (!document.hidden) await this.#inTurn(() => post("status").catch(refused).then(this.#show));
    setTimeout(() => this.#poll(), POLL_MS);
  }

  #show = (status) => {
    this.isAllowed = !status.obstacle;
    showIfAny(this.#obstacle, status.obstacle && `This page is read-only. ${status.obstacle}.`);
    this.#onStatus(status);
  };
}
