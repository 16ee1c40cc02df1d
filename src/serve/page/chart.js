// Draws a chart of the last few minutes. A line has a gap wherever its value was unknown.

import { duration, element, short } from "./parts.js";

/** @typedef {import("./status").Sample} Sample */
/** @typedef {{ name: string, color: string, of: (sample: Sample) => number | null }} Series */
/** @typedef {{ top: (highest: number) => number, text: (value: number) => string }} Axis */

const SPANS = [1, 2, 5, 10, 15].map((minutes) => minutes * 60000);

/** @type {(tag: string, attributes: Record<string, string>, ...children: Node[]) => SVGElement} */
const svg = (tag, attributes, ...children) => {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
};

/** @type {(value: number) => number} */
const roundedUp = (value) => {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
};

/** @type {Axis} */
export const ROWS_AXIS = { top: (highest) => roundedUp(Math.max(10, highest)), text: short };

/** @type {Axis} The top is a round number in the unit in which it is shown, and so is its half. */
export const DURATION_AXIS = {
  top: (highest) => {
    const unit = [86400000, 3600000, 60000].find((unit) => highest > 2 * unit) ?? 1000;
    return unit * roundedUp(Math.max(2, highest / unit));
  },
  text: duration,
};

/** @type {(series: Series, samples: Sample[], place: (time: number, value: number) => string) => SVGElement} */
const line = (series, samples, place) => {
  /** @type {Sample[][]} */
  const stretches = [[]];
  for (const sample of samples) series.of(sample) === null ? stretches.push([]) : stretches.at(-1)?.push(sample);
  const paths = stretches
    .filter((stretch) => stretch.length > 1)
    .flatMap((stretch) => {
      const points = stretch.map((sample) => place(sample.time, series.of(sample) ?? 0)).join("L");
      const baseline = [stretch.at(-1), stretch[0]].map((sample) => place(sample?.time ?? 0, 0)).join("L");
      const area = svg("path", { class: "area", d: `M${points}L${baseline}Z` });
      return [area, svg("path", { class: "line", d: `M${points}` })];
    });
  return svg("g", { class: series.color }, ...paths);
};

/** @type {(title: string, all: Series[], samples: Sample[], scale: Axis) => Node} */
export const chart = (title, all, samples, scale) => {
  const visible = all.filter((series, nth) => nth === 0 || samples.some((sample) => series.of(sample)));
  const [start, end] = [samples[0]?.time ?? 0, samples.at(-1)?.time ?? 0];
  const span = SPANS.find((span) => span >= end - start) ?? Math.max(...SPANS);
  const values = visible.flatMap((series) => samples.map((sample) => series.of(sample) ?? 0));
  const top = scale.top(Math.max(0, ...values));
  /** @type {(time: number, value: number) => string} */
  const place = (time, value) => `${100 - (100 * (end - time)) / span},${100 - (100 * value) / top}`;
  const plot = svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title },
    svg("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" }),
    ...visible.map((series) => line(series, samples, place)),
  );
  /** @type {(classes: string, labels: string[]) => Node} */
  const axis = (classes, labels) => element("div", classes, ...labels.map((label) => element("span", "", label)));
  const legend = visible.map((series) => element("span", `key ${series.color}`, series.name));
  return element(
    "section",
    "card chart",
    element("h2", "", title, ...(visible.length > 1 ? legend : [])),
    axis("values", [scale.text(top), scale.text(top / 2), "0"]),
    plot,
    axis("times", [`${duration(span)} ago`, "now"]),
  );
};
