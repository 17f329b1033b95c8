// The reviewer's controls and keys. They exist only if the page's address has a secret.

import { button, byId, make, onEnter } from "./common.js";
import { Edits, secret } from "./edits.js";
import { KEYS } from "./keys.js";
import { timeline } from "./marks.js";
import { player } from "./player.js";
import { Range } from "./range.js";
import { table } from "./table.js";
import { change, openEpisode, openRef, view } from "./view.js";

const ENDINGS = { "": "no new ending", terminated: "terminated", truncated: "truncated" };

const row = (...parts) => make("div", "row", ...parts);

function action(name, key, act) {
  const element = button("", name, act, name);
  element.append(" ", make("kbd", "", key));
  return Object.assign(element, { id: `edit-${name.toLowerCase()}` });
}

function box(name, ariaLabel, placeholder) {
  const plain = { type: "text", autocomplete: "off", autocapitalize: "off", spellcheck: false };
  return Object.assign(make("input"), plain, { id: `edit-${name}`, ariaLabel, placeholder });
}

class Editor {
  #episode = null;
  #range = new Range();
  #edits = new Edits((status) => this.#show(status));
  #marking = Promise.resolve();
  #tag = box("tag", "Set a tag", "key=value (t)");
  #task = box("task", "Correct the task", "new task (c)");
  #field = box("field", "The field that holds the label", "field");
  #label = box("label", "Label the range", "label, or true (l)");
  #ended = Object.assign(make("select"), { id: "edit-ended", ariaLabel: "How a trim ends it" });
  #undoButton = action("Undo", "u", () => this.#undo());
  #controls = Object.assign(make("fieldset"), { id: "editor", disabled: true, hidden: true });

  constructor() {
    this.#lay();
    this.#addKeys();
    this.#takeTyped(this.#tag, "tag", () => ({ episode: view.episode }));
    this.#takeTyped(this.#task, "task", () => ({ episode: view.episode }));
    const labelled = () => ({ ...this.#range.parameters, field: this.#field.value.trim() });
    this.#takeTyped(this.#label, "label", labelled);
    onEnter(this.#field, () => this.#label.select());
    addEventListener("episode", ({ detail }) => {
      this.#episode = detail;
      this.#controls.hidden = !detail;
      if (detail) this.#range.follow(detail);
    });
  }

  // While another episode is on its way, the range and the cursor are still those of the last.
  get #isReady() {
    return this.#edits.isAllowed && this.#episode?.ref === openRef();
  }

  #lay() {
    this.#field.value = "subtask";
    this.#ended.append(...Object.entries(ENDINGS).map(([value, text]) => new Option(text, value)));
    const good = action("Good", "g", () => this.#mark(true));
    const bad = action("Bad", "b", () => this.#mark(false));
    const trim = action("Trim", "x", () => this.#trim());
    this.#controls.append(
      row(good, bad, this.#undoButton, row(this.#tag, this.#task)),
      row(row(this.#field, this.#label), row(this.#ended, trim)),
      this.#edits.outcome,
    );
    // Above the lanes, which come and go, so that nothing moves from under the pointer.
    timeline.prepend(this.#range.element);
    timeline.before(this.#controls);
  }

  #addKeys() {
    const whenReady = (act) => () => this.#isReady && act();
    const keys = [
      ["g", "Mark the episode good, and open the next", () => this.#mark(true)],
      ["b", "Mark it bad, and open the next", () => this.#mark(false)],
      ["t", "Type a tag", () => this.#tag.select()],
      ["c", "Correct the task", () => this.#task.select()],
      ["i", "Start the range at this step", whenReady(() => this.#range.startAt(player.step))],
      ["o", "End the range at this step", whenReady(() => this.#range.endAt(player.step))],
      ["l", "Type a label for the range", () => this.#label.select()],
      ["n", "Name the field that holds the label", () => this.#field.select()],
      ["e", "Change how a trim ends the episode", () => this.#nextEnding()],
      ["x", "Trim the episode to the range", () => this.#trim()],
      ["u", "Undo the last edit", () => this.#undo()],
    ];
    const list = byId("keys").querySelector("dl");
    for (const [key, meaning, act] of keys) {
      KEYS[key] = (event) => event.repeat || act(); // A key that is held must not mark unseen takes.
      list.append(make("dt", "", make("kbd", "", key)), make("dd", "", meaning));
    }
  }

  #show({ obstacle, undo }) {
    this.#controls.disabled = Boolean(obstacle);
    this.#undoButton.ariaDisabled = !undo;
    this.#undoButton.title = undo ? `Undo: ${undo}` : "There is no edit to undo";
  }

  // The text stays in its box until it is saved, so that a mistake can be mended.
  #takeTyped(input, name, parameters) {
    onEnter(input, async () => {
      if (!this.#isReady) return;
      const text = input.value.trim();
      input.blur();
      const isSaved = await this.#edits.send(name, { ...parameters(), text });
      if (isSaved && input.value.trim() === text && input !== document.activeElement) {
        input.value = "";
      }
    });
  }

  // It moves on first, since the verdict may take the episode out of a filtered table.
  #mark(isGood) {
    this.#marking = this.#marking.then(async () => {
      const [ref, { episode }] = [openRef(), view];
      if (!this.#edits.isAllowed || !episode) return;
      await table.move(1, ref);
      const saving = this.#edits.send("tag", { episode, text: `good=${isGood}` });
      saving.then((isSaved) => isSaved || openEpisode(ref));
    });
  }

  #nextEnding() {
    this.#ended.selectedIndex = (this.#ended.selectedIndex + 1) % this.#ended.length;
  }

  async #trim() {
    if (!this.#isReady) return;
    const [ref, parameters] = [openRef(), { ...this.#range.parameters, ended: this.#ended.value }];
    const isSaved = await this.#edits.send("trim", parameters);
    // The step that was on the screen may be gone.
    if (isSaved && ref === openRef()) change({ step_id: "", step: "0", final: "" });
  }

  async #undo() {
    await this.#marking;
    const undone = this.#edits.isAllowed && (await this.#edits.send("undo"));
    if (undone) openEpisode(`${view.store}:${undone.episode}`);
  }
}

if (secret) new Editor();
