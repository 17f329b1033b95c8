// The top of the page: the totals, whether the page is up to date, and what is wrong.

import { byId, count, make, setChildren, setText, showIfAny } from "./common.js";
import { longName } from "./names.js";

const SILENT = "The viewer does not answer. This page goes on when it is back.";

// `summary` is null if the server did not answer.
export function show(summary) {
  const [status, mood] = statusOf(summary);
  setText(byId("status"), status);
  byId("status").className = mood;
  showIfAny(byId("problem"), summary ? summary.problem : SILENT);
  if (!summary) return;
  const awaited = summary.awaited.map((why) => `Waiting for a store: ${why}.`);
  showIfAny(byId("warnings"), [...awaited, ...summary.warnings].join("\n"));
  setChildren(byId("title"), longName(summary.title));
  showIfAny(byId("limit"), summary.limit && `This page shows only episodes with ${summary.limit}.`);
  document.title = `${summary.title} · diskreplay`;
  showTotals(summary);
}

function statusOf(summary) {
  if (!summary) return ["not connected", "lost"];
  if (summary.problem) return ["not up to date", "lost"];
  if (summary.awaited.length && !summary.episodes) return ["waiting", "waiting"];
  return [summary.pending ? "reading returns" : "following", ""];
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
  setChildren(byId("totals"), ...known.map(entry));
}
