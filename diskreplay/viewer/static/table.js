// The episode table. The server sorts and pages it, so its size does not matter here.

import {
  ask, button, byId, clamp, count, isSame, make, onEnter, serially, setChildren, setText,
  showIfAny,
} from "./common.js";
import { FILTER, filter } from "./filter.js";
import { longName, namer, storeName } from "./names.js";
import { player } from "./player.js";
import { change, openEpisode, openRef, record, view, watch } from "./view.js";

const PAGE = 50;
const NO_PAGE = { total: 0, offset: 0, rows: [] };
// `cells` gives the content of the column for each of the page's rows.
const column = (name, sort, cells) => ({ name, sort, cells });
const each = (content) => (rows) => rows.map(content);
const COLUMNS = {
  store: column("Store", "store", storeNames),
  id: column("Id", "episode", each((row) => String(row.episode))),
  return: column("Return", "return", each((row) => row.return ?? "…")),
  length: column("Length", "length", each((row) => count(row.length))),
  ended: column("Ended", "ended", each((row) => row.ended)),
  tags: column("Tags", null, (rows) => rows.map((row) => longName(tellingTags(row, rows)))),
  stream: column("Stream", "stream", streamNames),
};

function storeNames(rows, { stores }) {
  const name = namer(stores);
  return rows.map((row) => storeName(row.store, stores, name));
}

function streamNames(rows) {
  const streams = rows.map((row) => row.stream);
  return streams.map(namer(streams));
}

function isInWindow(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

const offsetInView = () => parseInt(view.offset, 10) || 0;
const tagsOf = (row) => row.tags.map(({ key, value }) => `${key}=${value}`);

// There is little room, so the tags that every row has give way to any others.
function tellingTags(row, rows) {
  const own = tagsOf(row).filter((tag) => !rows.every((other) => tagsOf(other).includes(tag)));
  return (own.length ? own : tagsOf(row)).join(" ");
}

class Table {
  #summary = null;
  #page = NO_PAGE;
  #columns = [];
  #body = byId("rows");
  #offset = offsetInView(); // Where the page starts if its first row is unknown or gone.
  #mustReveal = !view.from;
  #isFromAddress = true; // Until the page that the address names has been found.
  #isNewPage = false;
  #openPlace = null; // Where the open row last was, in case it is deleted.
  #changes = 0;
  #moving = Promise.resolve();
  #load = serially(() => this.#fetch());

  constructor() {
    byId("page-back").onclick = () => this.turn(-1);
    byId("page-on").onclick = () => this.turn(1);
    onEnter(byId("go-to"), (input) => this.#goTo(input));
    this.#body.onclick = ({ target }) => this.#choose(target);
    onEnter(this.#body, (row) => this.#choose(row));
    watch(["store", "episode", "sort", "order", "from", ...FILTER], (changed, isFromAddress) => {
      const isOpened = changed.includes("episode") || changed.includes("store");
      this.#mustReveal = isFromAddress ? !view.from : isOpened;
      this.#isFromAddress = isFromAddress;
      this.#openPlace = null;
      const isLeftBehind = this.#mark() !== this.#focusedRow && isOpened;
      if (isLeftBehind) this.#focusedRow?.blur(); // Or the arrow keys would go on from it.
      this.#reload(isFromAddress ? offsetInView() : view.from === "top" ? 0 : this.#offset);
    });
  }

  update(summary) {
    this.#summary = summary;
    this.#load();
  }

  turn(by) {
    const offset = this.#page.offset + by * PAGE;
    if (offset <= -PAGE || offset >= this.#page.total) return;
    record({ from: "top" });
    this.#mustReveal = this.#isFromAddress = false;
    this.#reload(Math.max(offset, 0));
  }

  // Opens the episode above or below `ref`, or else the focused row, or else the open one.
  move(by, ref = null) {
    this.#moving = this.#moving.then(() => this.#openNeighbour(by, ref)).catch(() => {});
    return this.#moving;
  }

  get #focusedRow() {
    return document.activeElement.closest("#rows tr");
  }

  async #openNeighbour(by, ref) {
    const from = ref ?? this.#focusedRow?.dataset.ref ?? openRef();
    const start = this.#focusedRow ?? this.#mark();
    const isWatched = start && isInWindow(start);
    if (from === openRef()) {
      this.#mustReveal = true;
      await this.#reload(this.#offset);
    }
    const { rows, offset, total } = this.#page;
    const at = rows.findIndex((row) => row.ref === from);
    const besideGap = this.#openPlace === null ? offset : this.#openPlace + Math.min(by, 0);
    const place = at < 0 ? besideGap : offset + at + by;
    if (place < 0 || place >= total) return;
    const beyond = () => ask("episodes", { ...this.#query(), offset: place, limit: 1 });
    openEpisode((rows[place - offset] ?? (await beyond()).rows[0]).ref);
    const focused = document.activeElement;
    await this.#load();
    const row = this.#mark();
    // The user may have begun to type while the page was on its way.
    const isTyping = document.activeElement !== focused && document.activeElement.matches("input");
    if (!isTyping) row?.focus({ preventScroll: true });
    if (isWatched) row?.scrollIntoView({ block: "nearest" });
  }

  #choose(target) {
    const row = target.closest("tr");
    if (row) player.present(row.dataset.ref);
  }

  // An id alone names an episode of the store that is open.
  #goTo(input) {
    const text = input.value.trim();
    if (text) player.present(text.includes(":") ? text : `${view.store}:${text}`);
    input.value = "";
    input.blur();
  }

  #query() {
    return { sort: view.sort, descending: Number(view.order === "descending"), ...filter() };
  }

  #reload(offset) {
    this.#offset = offset;
    this.#isNewPage = true;
    this.#changes += 1;
    return this.#load();
  }

  async #fetch() {
    if (!this.#summary) return;
    const changes = this.#changes;
    const isOrderFinal = view.sort !== "return" || !this.#summary.pending;
    const holding = this.#mustReveal ? openRef() : "";
    const place = { offset: this.#offset, limit: PAGE, first: view.from, holding };
    const page = await ask("episodes", { ...this.#query(), ...place }).catch((error) => error);
    if (changes !== this.#changes) return;
    if (page instanceof Error) return this.#show(NO_PAGE, page.message);
    this.#show(page, page.total ? "" : this.#whyEmpty(page.doubt));
    if (this.#isNewPage && !holding) byId("scroll").scrollTop = 0;
    if (holding || this.#isFromAddress) this.#scrollTo(this.#mark());
    this.#isNewPage = false;
    if (page.total && (isOrderFinal || !this.#isFromAddress)) this.#settle();
    const newest = page.rows.find((row) => row.ended !== "open") ?? page.rows[0];
    if (newest && !view.episode) openEpisode(newest.ref);
  }

  // If the row that the address starts the page with is gone, the open row decides.
  #settle() {
    const isLost = !["", "top", this.#page.rows[0].ref].includes(view.from);
    this.#mustReveal = this.#isFromAddress && isLost;
    this.#isFromAddress = false;
    this.#pin();
    if (this.#mustReveal) this.#load();
  }

  // A later page keeps its first row while the store grows. The first page shows what is new.
  #pin() {
    const { offset, rows } = this.#page;
    this.#offset = offset;
    const isPlain = !view.episode || rows.some((row) => row.ref === openRef());
    record({ from: offset ? rows[0].ref : isPlain ? "" : "top", offset: String(offset || "") });
  }

  #whyEmpty(doubt) {
    const { episodes, limit } = this.#summary;
    if (!episodes && limit) return `There is no episode with ${limit}.`;
    if (!episodes) return "There are no episodes yet.";
    return `No episode matches this filter${doubt && `: ${doubt}`}.`;
  }

  #show(page, note) {
    const { total, offset, rows } = (this.#page = page);
    const range = `${count(offset + 1)}–${count(offset + rows.length)} of ${count(total)}`;
    setText(byId("range"), total ? range : "none");
    showIfAny(byId("no-rows"), note);
    // Not `disabled`, which would take the focus from a reader who pages by keyboard.
    byId("page-back").ariaDisabled = offset === 0;
    byId("page-on").ariaDisabled = offset + PAGE >= total;
    this.#showHeadings();
    this.#showRows();
    this.#mark();
  }

  #showHeadings() {
    const { has_returns, has_stores } = this.#summary;
    // Once a row has needed a column, it stays, so that the table keeps its shape between pages.
    const isUsed = (key, test) => this.#columns.includes(key) || this.#page.rows.some(test);
    const optional = {
      store: has_stores,
      return: has_returns,
      tags: isUsed("tags", (row) => row.tags.length),
      stream: view.sort === "stream" || isUsed("stream", (row) => row.stream !== "0"),
    };
    const columns = Object.keys(COLUMNS).filter((key) => optional[key] ?? true);
    if (!isSame(columns, this.#columns)) {
      this.#columns = columns;
      byId("columns").replaceChildren(...columns.map(heading));
      this.#body.replaceChildren();
    }
    for (const th of byId("columns").children) {
      th.ariaSort = COLUMNS[th.className].sort === view.sort ? view.order : null;
    }
    byId("go-to").placeholder = has_stores ? "go to store:id" : "go to id";
  }

  // Rows that stay keep their elements, and so the focus and any click that is under way.
  #showRows() {
    const { rows } = this.#page;
    const old = new Map([...this.#body.children].map((tr) => [tr.dataset.ref, tr]));
    for (const [ref, tr] of old) if (!rows.some((row) => row.ref === ref)) tr.remove();
    const cells = this.#columns.map((key) => COLUMNS[key].cells(rows, this.#summary));
    rows.forEach((row, at) => {
      const tr = old.get(row.ref) ?? make("tr", "", ...this.#columns.map((c) => make("td", c)));
      Object.assign(tr.dataset, { id: row.id, ref: row.ref, ended: row.ended });
      cells.forEach((contents, i) => setChildren(tr.children[i], contents[at]));
      const next = this.#body.children[at] ?? null;
      if (next !== tr) this.#body.insertBefore(tr, next);
    });
  }

  // The table is one stop for the Tab key: the open episode's row, or else the first.
  #mark() {
    const rows = [...this.#body.children];
    const open = rows.find((row) => row.dataset.ref === openRef());
    for (const row of rows) {
      row.ariaCurrent = row === open ? "true" : null;
      row.tabIndex = row === (open ?? rows[0]) ? 0 : -1;
    }
    if (open) this.#openPlace = this.#page.offset + rows.indexOf(open);
    return open;
  }

  // Moves the table alone, where `scrollIntoView` would take a narrow page away from the player.
  #scrollTo(row) {
    if (!row) return;
    const box = byId("scroll");
    const least = row.offsetTop + row.offsetHeight - box.clientHeight;
    box.scrollTop = clamp(box.scrollTop, least, row.offsetTop - byId("columns").offsetHeight);
  }
}

function heading(key) {
  const { name, sort } = COLUMNS[key];
  const sortBy = () => {
    const isTurned = view.sort === sort && view.order === "descending";
    change({ sort, order: isTurned ? "ascending" : "descending", from: "top" });
  };
  return make("th", key, sort ? button("", name, sortBy) : name);
}

export const table = new Table();
