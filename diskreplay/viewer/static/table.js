// The episode table. The server sorts and pages it, so its size does not matter here.

import { ask, byId, count, make } from "./common.js";

const PAGE = 50;
const NAMES = {
  id: "Id", return: "Return", length: "Length", ended: "Ended", store: "Store", stream: "Stream",
};

export class Table {
  #query = { sort: "id", descending: 1, ended: "", offset: 0, limit: PAGE };
  #columns = [];
  #page = { total: 0, offset: 0, rows: [] };
  #asked = 0;
  #chosen = null;

  constructor(choose, report) {
    this.choose = choose;
    this.report = report;
    byId("ended").onchange = ({ target }) => this.#change({ ended: target.value, offset: 0 });
    byId("page-back").onclick = () => this.turn(-1);
    byId("page-on").onclick = () => this.turn(1);
  }

  get rows() {
    return this.#page.rows;
  }

  async update(summary) {
    const optional = { return: summary.has_returns, store: summary.has_stores };
    const columns = Object.keys(NAMES).filter((column) => optional[column] ?? true);
    if (String(columns) !== String(this.#columns)) {
      this.#columns = columns;
      byId("columns").replaceChildren(...columns.map((column) => this.#heading(column)));
    }
    await this.#load();
  }

  mark(id) {
    this.#chosen = id;
    const rows = [...byId("rows").children];
    const chosen = rows.find((row) => row.dataset.id === id);
    for (const row of rows) {
      row.ariaCurrent = row === chosen ? "true" : null;
      row.tabIndex = row === (chosen ?? rows[0]) ? 0 : -1;
    }
    return chosen;
  }

  async turn(by) {
    const offset = this.#page.offset + by * PAGE;
    if (offset < 0 || offset >= this.#page.total) return false;
    await this.#change({ offset });
    return true;
  }

  async move(by) {
    const at = this.rows.findIndex((row) => row.id === this.#chosen);
    let row = this.rows[at < 0 ? 0 : at + by];
    if (!row && (await this.turn(by))) row = this.rows.at(by > 0 ? 0 : -1);
    if (!row) return;
    this.choose(row.id);
    this.mark(row.id).focus();
  }

  async #change(change) {
    Object.assign(this.#query, change);
    await this.#load().catch(this.report);
    byId("rows").closest(".scroll").scrollTop = 0;
  }

  async #load() {
    const asked = ++this.#asked;
    const page = await ask("episodes", this.#query);
    if (asked !== this.#asked) return;
    this.#page = page;
    const { total, offset, rows } = page;
    const range = `${count(offset + 1)}–${count(offset + rows.length)} of ${count(total)}`;
    byId("range").textContent = total ? range : "none";
    byId("page-back").disabled = offset === 0;
    byId("page-on").disabled = offset + PAGE >= total;
    const direction = this.#query.descending ? "descending" : "ascending";
    for (const heading of byId("columns").children) {
      heading.ariaSort = heading.className === this.#query.sort ? direction : null;
    }
    this.#fill(rows);
  }

  #fill(rows) {
    const body = byId("rows");
    const focused = body.contains(document.activeElement) && document.activeElement.dataset.id;
    body.replaceChildren(...rows.map((row) => this.#row(row)));
    this.mark(this.#chosen);
    [...body.children].find((row) => row.dataset.id === focused)?.focus({ preventScroll: true });
  }

  #heading(column) {
    const sorter = make("button", "", NAMES[column]);
    sorter.onclick = () => {
      const descending = this.#query.sort === column ? 1 - this.#query.descending : 1;
      this.#change({ sort: column, descending, offset: 0 });
    };
    return make("th", column, sorter);
  }

  #row(row) {
    const texts = { ...row, return: row.return ?? "…", length: count(row.length) };
    const cells = this.#columns.map((column) => make("td", column, texts[column]));
    const element = make("tr", "", ...cells);
    Object.assign(element.dataset, { id: row.id, ended: row.ended });
    // Not `click`, which is lost if a live update replaces the row before the button is released.
    element.onpointerdown = (event) => event.button === 0 && this.choose(row.id);
    element.onkeydown = (event) => event.key === "Enter" && this.choose(row.id);
    return element;
  }
}
