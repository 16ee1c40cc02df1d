// Draws the page from `status.json`, every two seconds.

import { chart, DURATION_AXIS, ROWS_AXIS } from "./chart.js";
import { copies } from "./copies.js";
import { badge, bytes, count, duration, element, keyed, short, UNKNOWN, whole } from "./parts.js";
import { patchChildren } from "./patch.js";
import { catalogs, loggedWarnings, problems } from "./problems.js";
import { listenForChoices, tables } from "./tables.js";

/** @typedef {import("./status").Status} Status */
/** @typedef {{ activity: string, notice: string }} Outage Why the page cannot get the current status. */

const REFRESH_INTERVAL_MILLIS = 2000;
const TIMEOUT_MILLIS = 5000;
/** This many samples cover the default checkpoint interval. */
const RATE_SAMPLES = 5;
/** @type {Outage} */
const NO_ANSWER = { activity: "no answer", notice: "The process does not answer." };
/** @type {Outage} */
const NO_TOKEN = { activity: "no access", notice: "This page needs the token: add #token=… to its address." };

/** @type {{ status: Status, receivedAt: number } | null} */
let last = null;
/** @type {Outage | null} */
let outage = null;

/** @type {(label: string, value: string, note: string) => Node} */
const figure = (label, value, note) =>
  element(
    "section",
    "card figure",
    element("h2", "", label),
    element("b", "", outage ? UNKNOWN : value),
    element("p", "", note),
  );

/** @type {(samples: Status["samples"]) => number} A quiet source's changes arrive in bursts, at its checkpoints. */
const changesPerSecond = (samples) => {
  const recent = samples.slice(-RATE_SAMPLES);
  return recent.reduce((sum, sample) => sum + sample.changes_per_second, 0) / Math.max(1, recent.length);
};

/** @type {(status: Status) => HTMLElement} */
const flow = ({ source, sink, pipeline, activity, samples }) => {
  const isMoving = activity === "running" && changesPerSecond(samples) + (samples.at(-1)?.copied_per_second ?? 0) > 0;
  const pipe = () => element("div", `pipe ${isMoving ? "moving" : ""} ${activity === "retrying" ? "broken" : ""}`);
  /** @type {(label: string, name: string, note: string) => Node} */
  const stage = (label, name, note) =>
    element("div", "stage", element("h2", "", label), element("b", "", name), element("p", "", note));
  const mirrored = pipeline?.tables.filter((table) => table.state !== "dropped" && table.state !== "skipped") ?? [];
  const size = mirrored.reduce((sum, table) => sum + (table.size?.bytes ?? 0), 0);
  const formats = new Set(mirrored.flatMap((table) => table.views?.formats ?? []));
  const held = [count(mirrored.length, "table"), bytes(size), ...formats];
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

/** @type {(status: Status) => HTMLElement} */
const figures = ({ pipeline, samples, checked, now }) => {
  const [lag, held] = [pipeline?.lag_ms ?? null, pipeline?.held_log_bytes ?? null];
  return element(
    "div",
    "figures",
    figure("Lag", lag === null ? UNKNOWN : duration(lag), "the age of what readers see"),
    figure("Changes", `${short(changesPerSecond(samples))}/s`, `${whole(pipeline?.changes ?? 0)} in all`),
    figure("Last checkpoint", checked === null ? UNKNOWN : duration(now - checked), "ago"),
    figure("Log held", held === null ? UNKNOWN : bytes(held), held === null ? "not measured" : "on the source"),
  );
};

/** @type {(status: Status) => HTMLElement} */
const charts = ({ samples }) => {
  /** @type {import("./chart.js").Series[]} */
  const rates = [
    { name: "changes", color: "blue", of: (sample) => sample.changes_per_second },
    { name: "copied", color: "teal", of: (sample) => sample.copied_per_second },
  ];
  return element(
    "div",
    "charts",
    chart("Rows a second", rates, samples, ROWS_AXIS),
    chart("Lag", [{ name: "lag", color: "violet", of: (sample) => sample.lag_ms }], samples, DURATION_AXIS),
  );
};

/** @type {(status: Status) => HTMLElement} */
const header = ({ name, activity, pipeline, version }) => {
  const failed = pipeline?.tables.filter((table) => table.state === "failed").length ?? 0;
  return element(
    "header",
    "",
    element("h1", "", name),
    badge(activity),
    failed > 0 && !outage && badge(`${count(failed, "table")} failed`),
    element("span", "release", `inlet ${version}`),
  );
};

/** @type {(status: Status) => HTMLElement | false} */
const trouble = ({ trouble }) => trouble !== null && element("p", "trouble", trouble);

/** @type {(status: Status) => Node} */
const wholePage = (status) => {
  const parts = { header, trouble, flow, figures, problems, catalogs, copies, charts, tables, loggedWarnings };
  const nodes = Object.entries(parts).map(([name, part]) => {
    const node = part(status);
    return node && keyed(name, node);
  });
  return element("div", "", element("div", "stack", ...nodes));
};

/** @type {() => void} */
const draw = () => {
  const [notice, page] = [document.getElementById("notice"), document.getElementById("page")];
  const age = last ? ` Everything below is what it said ${duration(Date.now() - last.receivedAt)} ago.` : "";
  Object.assign(notice ?? {}, { textContent: outage ? outage.notice + age : "", hidden: !outage });
  const activity = outage?.activity ?? last?.status.activity ?? "";
  document.title = [last?.status.name, activity, "inlet"].filter(Boolean).join(" · ");
  if (page && last) patchChildren(page, wholePage({ ...last.status, activity }));
};

/**
 * Returns the token from the page's URL, both decoded and as written, because a `%` may be an escape or part of the
 * token. A browser does not send the URL's fragment to the server, so the token appears in no access log.
 * @type {() => string[]}
 */
const possibleTokens = () => {
  const written = location.hash.startsWith("#token=") ? location.hash.slice("#token=".length) : "";
  const decoded = written.replace(/%[2-7][0-9a-f]/gi, decodeURIComponent);
  return [...new Set([decoded, written])];
};

/** @type {() => Promise<Outage | null>} */
const fetchStatus = async () => {
  for (const token of possibleTokens()) {
    const headers = new Headers(token ? { Authorization: `Bearer ${token}` } : {});
    const answer = await fetch("status.json", { headers, signal: AbortSignal.timeout(TIMEOUT_MILLIS) });
    if (answer.ok) {
      last = { status: await answer.json(), receivedAt: Date.now() };
      return null;
    }
    if (answer.status !== 401) return { ...NO_ANSWER, notice: `The server answers with the error ${answer.status}.` };
  }
  return NO_TOKEN;
};

/** @type {() => Promise<void>} */
const refreshForever = async () => {
  outage = await fetchStatus().catch(() => NO_ANSWER);
  setTimeout(refreshForever, REFRESH_INTERVAL_MILLIS);
  draw();
};

listenForChoices(draw);
refreshForever();
