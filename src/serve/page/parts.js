// Helpers that create elements and format numbers. Strings only become text nodes, so a name cannot inject markup.

/** @typedef {Node | string | false | null | undefined} Child */

/** @type {(tag: string, classes: string, ...children: Child[]) => HTMLElement} */
export const element = (tag, classes, ...children) => {
  const node = document.createElement(tag);
  node.className = classes;
  node.append(...children.filter((child) => typeof child === "string" || child instanceof Node));
  return node;
};

/** @type {(value: number) => string} */
export const whole = (value) => value.toLocaleString("en");

/** @type {(value: number) => string} */
export const short = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @type {(count: number) => string} */
export const bytes = (count) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, count)) / 10));
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
};

/** @type {(millis: number) => string} */
export const duration = (millis) => {
  const seconds = Math.max(0, millis) / 1000;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
};
