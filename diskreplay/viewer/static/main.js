// Ties the charts, the table and the player together, and follows the store.

import { Chart } from "./chart.js";
import { ask, byId, count, make, setText, showIfAny } from "./common.js";
import { Player } from "./player.js";
import { Table } from "./table.js";

const POLL_MS = 1000;
const BUSY_POLL_MS = 250;

const player = new Player(rememberPlace);
const table = new Table(choose, (error) => showIfAny(byId("problem"), error.message));
const charts = {
  return: new Chart(byId("return-chart"), "Return", "line-0", choose),
  length: new Chart(byId("length-chart"), "Length", "line-2", choose),
};
let revision = null;
let remembering = null;

function choose(id, step = 0) {
  table.mark(id);
  for (const chart of Object.values(charts)) chart.mark(id);
  player.open(id, step);
}

// The address names the episode and step. Browsers limit how often it may change.
function rememberPlace() {
  clearTimeout(remembering);
  const write = () => history.replaceState(null, "", `#episode=${player.id}&step=${player.step}`);
  remembering = setTimeout(write, 200);
}

function goToPlace() {
  const place = new URLSearchParams(location.hash.slice(1));
  if (place.has("episode")) choose(place.get("episode"), parseInt(place.get("step"), 10) || 0);
}

function showTotals(summary) {
  const totals = {
    steps: count(summary.steps),
    episodes: count(summary.episodes),
    "mean return": summary.mean_return,
    "mean length": summary.mean_length,
  };
  const known = Object.entries(totals).filter(([, value]) => value !== null);
  const entry = ([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value));
  byId("totals").replaceChildren(...known.map(entry));
  setText(byId("title"), summary.title);
  document.title = `${summary.title} · diskreplay`;
}

async function update(summary) {
  const [data] = await Promise.all([ask("charts"), table.update(summary)]);
  showTotals(summary);
  charts.return.element.hidden = !summary.has_returns;
  for (const [name, chart] of Object.entries(charts)) {
    chart.show(data[name], data.count, summary.has_stores);
  }
  const newest = table.rows.find((row) => row.ended !== "open") ?? table.rows[0];
  if (player.id !== null) player.follow();
  else if (newest) choose(newest.id);
  revision = summary.revision;
}

function showStatus(text, problem) {
  setText(byId("status"), text);
  byId("status").className = problem ? "lost" : "";
  showIfAny(byId("problem"), problem);
}

async function poll() {
  let pause = POLL_MS;
  try {
    if (!document.hidden || revision === null) {
      const summary = await ask("summary");
      if (summary.revision !== revision) await update(summary);
      const isBusy = summary.pending > 0 && !summary.problem;
      showStatus(isBusy ? "reading returns" : "following", summary.problem);
      if (isBusy) pause = BUSY_POLL_MS;
    }
  } catch {
    revision = null;
    showStatus("not connected", "The viewer does not answer. This page goes on when it is back.");
  }
  setTimeout(poll, pause);
}

const KEYS = {
  " ": () => player.toggle(),
  ArrowLeft: (event) => player.seek(player.step - (event.shiftKey ? 10 : 1)),
  ArrowRight: (event) => player.seek(player.step + (event.shiftKey ? 10 : 1)),
  Home: () => player.seek(0),
  End: () => player.seek(Infinity),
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
  "?": () => byId("keys").showModal(),
};

function belongsToControl({ target, key }) {
  if (target.closest("dialog, #go-to")) return true;
  const isVertical = key === "ArrowUp" || key === "ArrowDown";
  if (isVertical && target.closest("select, #tracks")) return true;
  return key === " " && target.matches("select, button:not(#play)");
}

addEventListener("keydown", (event) => {
  const isShortcut = event.metaKey || event.ctrlKey !== event.altKey; // Both together are AltGr.
  if (!Object.hasOwn(KEYS, event.key) || isShortcut || belongsToControl(event)) return;
  event.preventDefault();
  KEYS[event.key](event);
});
addEventListener("hashchange", goToPlace);
byId("show-keys").onclick = () => byId("keys").showModal();
byId("hide-keys").onclick = () => byId("keys").close();
byId("go-to").onkeydown = ({ key, target }) => {
  if (key === "Enter" && target.value.trim()) choose(target.value.trim());
  if (key === "Enter" || key === "Escape") {
    target.value = "";
    target.blur();
  }
};

goToPlace();
poll();
