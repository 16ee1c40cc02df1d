// Shows the list of tables, which the user can filter and sort. By default, tables that need attention come first.

import { badge, bytes, count, duration, element, keyed, UNKNOWN, whole, withAttributes } from "./parts.js";

/** @typedef {import("./status").Status} Status */
/** @typedef {import("./status").Table} Table */
/** @typedef {import("./parts.js").Child} Child */
/**
 * @typedef {object} Column
 * @property {string} title
 * @property {string} classes
 * @property {(table: Table, now: number) => Child[]} cell
 * @property {(table: Table) => number} [rank] Sorting by the column starts with the lowest rank. Names break ties.
 */

const ROWS_SHOWN_AT_FIRST = 25;
const STATES_BY_URGENCY = [
  "failed",
  "stale",
  "detached",
  "recopying",
  "rewriting",
  "copying",
  "skipped",
  "current",
  "dropped",
];
const INEXACT_ROWS_NOTE =
  "A count with ≤ includes deleted rows and old versions until compaction merges them. Queries do not see those.";

/** What the reader has chosen. */
const choices = { text: "", state: "", sortedBy: "State", isReversed: false, showsAll: false };

/** @type {(time: string | null, now: number) => string} */
const ago = (time, now) => (time ? `${duration(now - Date.parse(time))} ago` : UNKNOWN);

/** @type {(time: string | null) => number} */
const newestFirst = (time) => (time ? -Date.parse(time) : 0);

/** @type {(text: string | null | false) => Child} */
const note = (text) => (text ? element("small", "", text) : null);

/** @type {(table: Table) => number} */
const urgency = ({ state, blocked_by, inserts_only }) =>
  blocked_by ? 0.5 : STATES_BY_URGENCY.indexOf(state) - (inserts_only ? 0.25 : 0);

/** @type {(table: Table) => Child[]} */
const stateCell = ({ state, inserts_only, waiting_for, reason }) => [
  badge(state, waiting_for !== null && state !== "stale" ? "" : undefined),
  inserts_only && badge("polled"),
  note(waiting_for ? `waits for ${waiting_for}` : reason),
];

/** @type {(table: Table) => Child[]} */
const rowsCell = ({ size }) => {
  if (!size) return [UNKNOWN];
  const deletes = size.unmerged_deletes > 0 && `${count(size.unmerged_deletes, "delete")} to merge`;
  return [`${size.rows_are_exact ? "" : "≤ "}${whole(size.rows)}`, note(deletes)];
};

/** @type {(table: Table) => Child[]} */
const levelsCell = ({ size }) =>
  (size?.levels ?? []).map(
    (files, level) => files > 0 && element("span", "level", element("i", "", `L${level}`), whole(files)),
  );

/** @type {Column[]} */
const COLUMNS = [
  { title: "Table", classes: "name", cell: ({ name }) => [name], rank: () => 0 },
  { title: "State", classes: "state", cell: stateCell, rank: urgency },
  {
    title: "Lag",
    classes: "number from-medium",
    cell: ({ lag_ms }) => [lag_ms === null ? UNKNOWN : duration(lag_ms)],
    rank: ({ lag_ms }) => -(lag_ms ?? -1),
  },
  {
    title: "Last changed",
    classes: "number from-medium",
    cell: ({ last_changed }, now) => [ago(last_changed, now)],
    rank: ({ last_changed }) => newestFirst(last_changed),
  },
  { title: "Rows", classes: "number", cell: rowsCell, rank: ({ size }) => -(size?.rows ?? -1) },
  {
    title: "Size",
    classes: "number from-wide",
    cell: ({ size }) => [size ? bytes(size.bytes) : UNKNOWN],
    rank: ({ size }) => -(size?.bytes ?? -1),
  },
  {
    title: "Files",
    classes: "number from-wide",
    cell: ({ size }) => [size ? whole(size.files) : UNKNOWN],
    rank: ({ size }) => -(size?.files ?? -1),
  },
  { title: "By level", classes: "from-wide", cell: levelsCell },
  {
    title: "Schema changed",
    classes: "number from-wide",
    cell: ({ schema_changed }, now) => [ago(schema_changed, now)],
    rank: ({ schema_changed }) => newestFirst(schema_changed),
  },
];

/** @type {(attributes: Record<string, string>, ...children: Child[]) => HTMLElement} */
const button = (attributes, ...children) =>
  withAttributes(element("button", "", ...children), { type: "button", ...attributes });

/** @type {(column: Column) => Node} */
const heading = ({ title, classes, rank }) => {
  const cell = element("th", classes, rank ? button({ "data-sort": title }, title) : title);
  // Numbers and times are sorted from the highest down, and names and states from the first on.
  const order = classes.includes("number") === choices.isReversed ? "ascending" : "descending";
  return withAttributes(cell, title === choices.sortedBy ? { "aria-sort": order } : {});
};

/** @type {(table: Table, now: number) => Node} */
const row = (table, now) => {
  const cells = COLUMNS.map(({ classes, cell }, nth) => element(nth ? "td" : "th", classes, ...cell(table, now)));
  return keyed(table.name, element("tr", "", ...cells));
};

/** @type {(all: Table[]) => Node} */
const filters = (all) => {
  const search = withAttributes(element("input", ""), {
    type: "search",
    placeholder: "Filter by name",
    "aria-label": "Filter the tables by name",
    value: choices.text,
  });
  const buttons = STATES_BY_URGENCY.map((state) => {
    const [tables, isChosen] = [all.filter((table) => table.state === state).length, state === choices.state];
    const attributes = { "data-key": state, "data-state": state, "aria-pressed": `${isChosen}` };
    return (tables > 0 || isChosen) && button(attributes, badge(state), whole(tables));
  });
  return element("div", "filters", element("h2", "", "Tables"), search, ...buttons);
};

/** @type {(all: Table[]) => Table[]} */
const chosenTables = (all) => {
  const text = choices.text.trim().toLowerCase();
  const rank = COLUMNS.find(({ title }) => title === choices.sortedBy)?.rank ?? urgency;
  const { compare } = new Intl.Collator("en", { numeric: true });
  const chosen = all
    .filter(({ name, state }) => name.toLowerCase().includes(text) && (!choices.state || state === choices.state))
    .sort((one, other) => rank(one) - rank(other) || compare(one.name, other.name));
  return choices.isReversed ? chosen.reverse() : chosen;
};

/** @type {(status: Status) => HTMLElement | false} */
export const tables = ({ pipeline, now }) => {
  if (!pipeline?.tables.length) return false;
  const chosen = chosenTables(pipeline.tables);
  const shown = choices.showsAll ? chosen : chosen.slice(0, ROWS_SHOWN_AT_FIRST);
  const head = element("thead", "", element("tr", "", ...COLUMNS.map(heading)));
  const toggle = choices.showsAll ? `Show the first ${ROWS_SHOWN_AT_FIRST}` : `Show all ${whole(chosen.length)}`;
  return element(
    "section",
    "card tables",
    filters(pipeline.tables),
    element("table", "", head, element("tbody", "", ...shown.map((table) => row(table, now)))),
    chosen.length === 0 && element("p", "faint", "No table matches the filter."),
    chosen.length > ROWS_SHOWN_AT_FIRST && button({ "data-show-all": `${!choices.showsAll}` }, toggle),
    shown.some(({ size }) => size?.rows_are_exact === false) && element("p", "faint", INEXACT_ROWS_NOTE),
  );
};

/** @type {(redraw: () => void) => void} Calls `redraw` after each choice that the reader makes. */
export const listenForChoices = (redraw) => {
  document.addEventListener("input", ({ target }) => {
    if (target instanceof HTMLInputElement) choices.text = target.value;
    redraw();
  });
  document.addEventListener("click", ({ target }) => {
    const pressed = target instanceof Element && target.closest("button");
    if (!pressed) return;
    const { state, sort, showAll } = pressed.dataset;
    if (state) choices.state = state === choices.state ? "" : state;
    if (showAll) choices.showsAll = showAll === "true";
    if (sort) {
      choices.isReversed = sort === choices.sortedBy && !choices.isReversed;
      choices.sortedBy = sort;
    }
    redraw();
  });
};
