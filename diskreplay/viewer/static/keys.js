// The keyboard shortcuts. A key that is not one of them, or that a control needs, is left alone.

import { byId } from "./common.js";
import { visitNextMark } from "./marks.js";
import { player } from "./player.js";
import { table } from "./table.js";

export const KEYS = {
  " ": () => player.toggle(),
  ArrowLeft: (event) => player.seek(player.step - (event.shiftKey ? 10 : 1)),
  ArrowRight: (event) => player.seek(player.step + (event.shiftKey ? 10 : 1)),
  Home: () => player.seek(0),
  End: () => player.seek(player.lastStep),
  ArrowUp: () => table.move(-1),
  ArrowDown: () => table.move(1),
  k: () => table.move(-1),
  j: () => table.move(1),
  "[": () => table.turn(-1),
  "]": () => table.turn(1),
  "+": () => player.zoom(0.5),
  "=": () => player.zoom(0.5),
  "-": () => player.zoom(2),
  "/": () => byId("go-to").focus(),
  f: () => byId("where").focus(),
  s: () => byId("step-number").select(),
  m: visitNextMark,
  "?": () => byId("keys").showModal(),
};

// Space presses a control that the keyboard reached. After a click, it plays.
let isPointing = false;

function belongsToControl({ target, key }) {
  if (target.closest("dialog, input[type=text]")) return true;
  if (key === "ArrowUp" || key === "ArrowDown") {
    return target.matches("select") || (!isPointing && target.closest("#tracks, #cameras"));
  }
  return key === " " && !isPointing && target.matches("select, summary, button");
}

addEventListener("pointerdown", () => (isPointing = true));
addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Tab") isPointing = false;
  if (key === "Escape" && target.matches("input[type=text]")) target.blur();
  const isBrowsers = event.metaKey || event.ctrlKey !== event.altKey; // Both together are AltGr.
  if (!Object.hasOwn(KEYS, key) || isBrowsers || belongsToControl(event)) return;
  event.preventDefault();
  if (key === " " && target.matches("select, summary, button")) target.blur(); // Or keyup clicks.
  KEYS[key](event);
});
byId("show-keys").onclick = () => byId("keys").showModal();
byId("hide-keys").onclick = () => byId("keys").close();
