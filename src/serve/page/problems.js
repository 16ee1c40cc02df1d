// Shows what needs attention now, with the remedies, how current the outside catalogs are, and the last warnings in the
// log.

import { badge, count, duration, element, keyed, withAttributes } from "./parts.js";

/** @typedef {import("./status").Status} Status */
/** @typedef {import("./status").Table} Table */

/** A catalog that keeps up is behind for a moment after each checkpoint, which is not worth showing. */
const CATALOG_LAG_MILLIS = 2000;

/** @type {(text: string) => (Node | string)[]} Shows text in backticks as code, which one click selects. */
const withCode = (text) => {
  const parts = text.split("`");
  // MySQL's statements have backticks of their own, so only a single pair is known to enclose a whole command.
  return parts.length === 3 ? [parts[0], element("code", "", parts[1]), parts[2]] : [text];
};

/** @type {(key: string, label: Node, ...lines: string[]) => Node} */
const item = (key, label, ...lines) =>
  keyed(key, element("li", "", label, element("div", "", ...lines.map((line) => element("p", "", ...withCode(line))))));

/** @type {(table: Table) => Node} */
const failedItem = ({ name, error, help }) => item(name, badge("failed"), `${name}: ${error}`, `help: ${help}`);

/** @type {(table: Table) => Node} */
const blockedItem = ({ name, waiting_for, blocked_by }) =>
  item(name, badge("blocked"), `${name} waits for ${waiting_for}, blocked by ${blocked_by}`);

/** @type {(items: Node[]) => Node} The list can be focused, so that the keyboard can scroll it. */
const scrollingList = (items) => withAttributes(element("ul", "", ...items), { tabindex: "0" });

/** @type {(status: Status) => HTMLElement | false} */
export const problems = ({ pipeline }) => {
  const tables = pipeline?.tables ?? [];
  const items = [
    ...tables.filter((table) => table.error !== null).map(failedItem),
    ...tables.filter((table) => table.blocked_by !== null).map(blockedItem),
    ...(pipeline?.warnings ?? []).map((text) => item(text, badge("warning"), text)),
  ];
  const title = element("h2", "", `Needs attention: ${count(items.length, "item")}`);
  return items.length > 0 && element("section", "card messages problems", title, scrollingList(items));
};

/** @type {(catalog: import("./status").Catalog) => Node} */
const catalogItem = ({ name, lag_ms, registered_tables, tables_behind, error }) => {
  const isBehind = lag_ms >= CATALOG_LAG_MILLIS;
  const label = error === null ? badge(isBehind ? "behind" : "current") : badge("no answer");
  const lag = isBehind ? `, ${count(tables_behind, "table")} behind by ${duration(lag_ms)}` : "";
  return item(name, label, `${name}: ${count(registered_tables, "table")}${lag}`);
};

/** @type {(status: Status) => HTMLElement | false} */
export const catalogs = ({ pipeline }) => {
  const items = (pipeline?.catalogs ?? []).map(catalogItem);
  return items.length > 0 && element("section", "card messages", element("h2", "", "Catalogs"), scrollingList(items));
};

/** @type {(status: Status) => HTMLElement | false} */
export const loggedWarnings = ({ logged_warnings, now }) => {
  const items = logged_warnings.map(({ time, text }) =>
    item(text, element("span", "faint", `${duration(now - time)} ago`), text),
  );
  const title = element("summary", "", `The log has ${count(items.length, "earlier warning")}`);
  return items.length > 0 && element("details", "card messages", title, scrollingList(items));
};
