// Starts the parts of the page, and tells them when the stores change.

import * as charts from "./charts.js";
import { ask } from "./common.js";
import "./editor.js";
import "./filter.js";
import * as header from "./header.js";
import "./keys.js";
import { player } from "./player.js";
import { table } from "./table.js";

const POLL_MS = 1000;
const BUSY_POLL_MS = 250;
const PATIENCE_MS = 4000; // A suspended server keeps its connections open, and never answers.

let revision = null;

async function poll() {
  let pause = POLL_MS;
  if (!document.hidden || revision === null) {
    const summary = await ask("summary", {}, AbortSignal.timeout(PATIENCE_MS)).catch(() => null);
    header.show(summary);
    if (summary && summary.revision !== revision) {
      for (const part of [table, charts, player]) part.update(summary);
    }
    revision = summary?.revision ?? null;
    if (summary?.pending && !summary.problem) pause = BUSY_POLL_MS;
  }
  setTimeout(poll, pause);
}

poll();
