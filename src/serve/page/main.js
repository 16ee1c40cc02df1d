// Draws the page from `status.json`, every two seconds.

import { chart } from "./chart.js";
import { bytes, duration, element, short, whole } from "./parts.js";

/** @typedef {import("./status").Status} Status */
/** @typedef {import("./status").Pipeline} Pipeline */
/** @typedef {import("./status").Table} Table */

const REFRESH_INTERVAL_MILLIS = 2000;
const TIMEOUT_MILLIS = 10000;
const UNKNOWN = "–";
/** @type {Record<string, string>} */
const TONES = {
  running: "good",
  current: "good",
  starting: "busy",
  copying: "busy",
  recopying: "busy",
  stale: "busy",
  polled: "",
  dropped: "",
};

/** @type {(state: string) => Node} */
const badge = (state) => element("span", `badge ${TONES[state] ?? "bad"}`, state);

/** @type {(label: string, value: string, note: string) => Node} */
const figure = (label, value, note) =>
  element("section", "card figure", element("h2", "", label), element("b", "", value), element("p", "", note));

/** @type {(status: Status) => Node} */
const flow = ({ source, sink, pipeline, activity, samples }) => {
  const last = samples.at(-1);
  const isMoving = activity === "running" && last && last.changes_per_second + last.copied_per_second > 0;
  const pipe = () => element("div", `pipe ${isMoving ? "moving" : ""} ${activity === "retrying" ? "broken" : ""}`);
  /** @type {(label: string, name: string, note: string) => Node} */
  const stage = (label, name, note) =>
    element("div", "stage", element("h2", "", label), element("b", "", name), element("p", "", note));
  const tables = pipeline?.tables.filter((table) => table.state !== "dropped") ?? [];
  const size = tables.reduce((sum, table) => sum + (table.size?.bytes ?? 0), 0);
  const formats = new Set(tables.flatMap((table) => table.views?.formats ?? []));
  const held = [`${whole(tables.length)} ${tables.length === 1 ? "table" : "tables"}`, bytes(size), ...formats];
  return element(
    "section",
    "card flow",
    stage("Source", source, pipeline?.position ? `at ${pipeline.position}` : ""),
    pipe(),
    stage("inlet", `checkpoint ${whole(pipeline?.checkpoint ?? 0)}`, pipeline?.group ? `group ${pipeline.group}` : ""),
    pipe(),
    stage("Sink", sink, held.join(" · ")),
  );
};

/** @type {(status: Status) => Node} */
const figures = ({ pipeline, samples, checked, now }) => {
  const [lag, held] = [pipeline?.lag_ms ?? null, pipeline?.held_log_bytes ?? null];
  const holds = pipeline?.source === "postgres" || pipeline?.source === "pulsar";
  return element(
    "div",
    "figures",
    figure("Lag", lag === null ? UNKNOWN : duration(lag), "behind the source"),
    figure("Changes", `${short(samples.at(-1)?.changes_per_second ?? 0)}/s`, `${whole(pipeline?.changes ?? 0)} in all`),
    figure("Last checkpoint", checked === null ? UNKNOWN : duration(now - checked), "ago"),
    figure("Log held", held === null ? UNKNOWN : bytes(held), holds ? "on the source" : "the source keeps none for us"),
  );
};

/** @type {(status: Status) => Node} */
const charts = ({ samples }) => {
  /** @type {import("./chart.js").Series[]} */
  const rates = [
    { name: "changes", color: "blue", of: (sample) => sample.changes_per_second },
    { name: "copied", color: "teal", of: (sample) => sample.copied_per_second },
  ];
  return element(
    "div",
    "charts",
    chart("Rows a second", rates, samples, 10, short),
    chart("Lag", [{ name: "lag", color: "violet", of: (sample) => sample.lag_ms }], samples, 100, duration),
  );
};

/** @type {(status: Status) => Node | false} */
const copies = ({ report }) => {
  const rows = Object.entries(report.copies).map(([name, { rows, estimated_rows }]) => {
    const [bar, all] = [document.createElement("progress"), Math.max(rows, estimated_rows, 1)];
    Object.assign(bar, { max: all, value: rows });
    return element("li", "", element("b", "", name), bar, element("span", "", `${whole(rows)} of about ${whole(all)}`));
  });
  return rows.length > 0 && element("section", "card copies", element("h2", "", "Copying"), element("ul", "", ...rows));
};

/** @type {(status: Status) => Node | false} */
const warnings = ({ pipeline, logged_warnings, now }) => {
  /** @type {(when: string, text: string) => Node} */
  const item = (when, text) => element("li", "", element("span", "", when), element("p", "", text));
  const items = [
    ...(pipeline?.warnings ?? []).map((text) => item("standing", text)),
    ...logged_warnings.map(({ time, text }) => item(`${duration(now - time)} ago`, text)),
  ];
  const list = element("ul", "", ...items);
  return items.length > 0 && element("section", "card warnings", element("h2", "", "Warnings"), list);
};

/** @type {(table: Table, now: number) => Node} */
const row = ({ name, state, inserts_only, size, schema_changed }, now) => {
  const levels = (size?.levels ?? []).map(
    (files, level) => files > 0 && element("span", "level", element("i", "", `L${level}`), whole(files)),
  );
  return element(
    "tr",
    "",
    element("th", "", name),
    element("td", "", badge(state), inserts_only && badge("polled")),
    element("td", "number", size ? `${size.rows_are_exact ? "" : "≤ "}${whole(size.rows)}` : UNKNOWN),
    element("td", "number wide", size ? bytes(size.bytes) : UNKNOWN),
    element("td", "number wide", size ? whole(size.files) : UNKNOWN),
    element("td", "wide", ...levels),
    element("td", "number wide", schema_changed ? `${duration(now - Date.parse(schema_changed))} ago` : UNKNOWN),
  );
};

/** @type {(status: Status) => Node | false} */
const tables = ({ pipeline, now }) => {
  const headings = [
    ["Table", ""],
    ["State", ""],
    ["Rows", "number"],
    ["Size", "number wide"],
    ["Files", "number wide"],
    ["By level", "wide"],
    ["Schema changed", "number wide"],
  ];
  const head = element("thead", "", element("tr", "", ...headings.map(([text, kind]) => element("th", kind, text))));
  const rows = (pipeline?.tables ?? []).map((table) => row(table, now));
  return rows.length > 0 && element("section", "card", element("table", "", head, element("tbody", "", ...rows)));
};

/** @type {(status: Status) => Node} */
const wholePage = (status) =>
  element(
    "div",
    "stack",
    element(
      "header",
      "",
      element("h1", "", status.name),
      badge(status.activity),
      element("span", "release", `inlet ${status.version}`),
    ),
    status.trouble && element("p", "trouble", status.trouble),
    ...[flow, figures, charts, copies, warnings, tables].map((part) => part(status)),
  );

/** @type {() => Promise<string>} Returns what is wrong, if anything. */
const refresh = async () => {
  // A browser does not send the URL's fragment to the server, so the token appears in no access log.
  const token = location.hash.startsWith("#token=") ? decodeURIComponent(location.hash.slice("#token=".length)) : "";
  const headers = new Headers(token ? { Authorization: `Bearer ${token}` } : {});
  const answer = await fetch("status.json", { headers, signal: AbortSignal.timeout(TIMEOUT_MILLIS) });
  if (answer.status === 401) return "This page needs the token: add #token=… to its address.";
  /** @type {Status} */
  const status = await answer.json();
  document.title = `${status.name} · ${status.activity} · inlet`;
  document.getElementById("page")?.replaceChildren(wholePage(status));
  return "";
};

/** @type {() => Promise<void>} */
const refreshForever = async () => {
  const error = await refresh().catch(() => "The process does not answer. This is the last that it said.");
  Object.assign(document.getElementById("notice") ?? {}, { textContent: error, hidden: !error });
  setTimeout(refreshForever, REFRESH_INTERVAL_MILLIS);
};

refreshForever();
