// Shows the copies in progress: first their total and the time left, then the tables being read, then those waiting.

import { count, duration, element, keyed, whole, withAttributes } from "./parts.js";

/** @typedef {import("./status").Status} Status */
/** @typedef {import("./status").Copy} Copy */

const MAX_WAITING_SHOWN = 4;
/** The speed of all copies is the average of this many samples, which cover half a minute. */
const SPEED_SAMPLES = 15;

/**
 * When the page first saw each table being read, and how many rows had been copied by then.
 * @type {Map<string, { time: number, rows: number }>}
 */
const firstSeen = new Map();

/** @type {(copy: Copy) => boolean} */
const isReading = (copy) => copy.waiting_for === null;

/** @type {(copy: Copy) => number | null} Returns null if the source has no estimate, or if it was too low. */
const rowsLeft = ({ rows, estimated_rows, stage }) => {
  if (stage === "finishing") return 0;
  return estimated_rows !== null && estimated_rows > rows ? estimated_rows - rows : null;
};

/** @type {(status: Status) => void} */
const noteFirstSeen = ({ copies, now }) => {
  const reading = new Map(copies.filter(isReading).map((copy) => [copy.name, copy.rows]));
  for (const [name, first] of firstSeen) if ((reading.get(name) ?? -1) < first.rows) firstSeen.delete(name);
  for (const [name, rows] of reading) if (!firstSeen.has(name)) firstSeen.set(name, { time: now, rows });
};

/** @type {(rows: number, left: number | null) => Node} The bar is indeterminate if `left` is null. */
const bar = (rows, left) =>
  withAttributes(element("progress", ""), left === null ? {} : { max: `${rows + left || 1}`, value: `${rows}` });

/** @type {(left: number, rowsPerSecond: number) => string} */
const timeLeft = (left, rowsPerSecond) => duration(1000 * Math.ceil(left / rowsPerSecond));

/** @type {(copy: Copy, now: number) => Node} */
const readingRow = (copy, now) => {
  const [left, first] = [rowsLeft(copy), firstSeen.get(copy.name) ?? { time: now, rows: copy.rows }];
  const speed = (1000 * (copy.rows - first.rows)) / Math.max(1, now - first.time);
  const eta = left !== null && speed > 0 ? ` · about ${timeLeft(left, speed)} left` : "";
  const text =
    left === null
      ? `${count(copy.rows, "row")} so far, of an unknown number`
      : `${whole(copy.rows)} of about ${whole(copy.rows + left)} rows${eta}`;
  return keyed(copy.name, element("li", "", element("b", "", copy.name), bar(copy.rows, left), element("p", "", text)));
};

/** @type {(copy: Copy) => Node} */
const waitingRow = ({ name, rows, estimated_rows, waiting_for }) => {
  const expected = estimated_rows === null ? "" : `about ${count(estimated_rows, "row")}`;
  const size = element("p", "", rows > 0 ? `${count(rows, "row")} so far` : expected);
  return keyed(
    name,
    element("li", "waiting", element("b", "", name), element("span", "", `waits for ${waiting_for}`), size),
  );
};

/** @type {(status: Status) => Node} */
const totalRow = ({ copies, finished_copies, rows_of_finished_copies, samples }) => {
  const rows = copies.reduce((sum, copy) => sum + copy.rows, rows_of_finished_copies);
  const left = copies.reduce((sum, copy) => sum + (rowsLeft(copy) ?? 0), 0);
  const hasUnknown = copies.some((copy) => rowsLeft(copy) === null);
  const recent = samples.slice(-SPEED_SAMPLES).map((sample) => sample.copied_per_second);
  const sinceStart = recent.slice(Math.max(0, recent.findIndex(Boolean)));
  const speed = sinceStart.reduce((sum, rate) => sum + rate, 0) / Math.max(1, sinceStart.length);
  const [isUnknown, bound] = [hasUnknown && left === 0, hasUnknown ? "at least" : "about"];
  const eta = left > 0 && speed > 0 ? ` · ${bound} ${timeLeft(left, speed)} left` : "";
  const text = isUnknown
    ? `${count(rows, "row")} so far`
    : `${whole(rows)} of ${bound} ${whole(rows + left)} rows${eta}`;
  const tables = `${whole(finished_copies)} of ${count(finished_copies + copies.length, "table")} done`;
  return element("li", "total", element("b", "", tables), bar(rows, isUnknown ? null : left), element("p", "", text));
};

/** @type {(status: Status) => HTMLElement | false} */
export const copies = (status) => {
  noteFirstSeen(status);
  if (status.copies.length === 0) return false;
  const waiting = status.copies.filter((copy) => !isReading(copy));
  waiting.sort((one, other) => Number(one.stage === "queued") - Number(other.stage === "queued"));
  const hidden = waiting.length - MAX_WAITING_SHOWN;
  const rows = [
    totalRow(status),
    ...status.copies.filter(isReading).map((copy) => readingRow(copy, status.now)),
    ...waiting.slice(0, MAX_WAITING_SHOWN).map(waitingRow),
    hidden > 0 && element("li", "waiting", `and ${whole(hidden)} more waiting`),
  ];
  return element("section", "card copies", element("h2", "", "Copying"), element("ul", "", ...rows));
};
