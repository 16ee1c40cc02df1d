// Helpers that create elements and format numbers. Strings only become text nodes, so a name cannot inject markup.

/** @typedef {Node | string | false | null | undefined} Child */

export const UNKNOWN = "–";
/** @type {Record<string, string>} */
const TONES = {
  running: "good",
  current: "good",
  starting: "busy",
  copying: "busy",
  recopying: "busy",
  rewriting: "busy",
  stale: "wary",
  behind: "wary",
  blocked: "wary",
  warning: "wary",
  polled: "",
  skipped: "",
  dropped: "",
};

/** @type {(tag: string, classes: string, ...children: Child[]) => HTMLElement} */
export const element = (tag, classes, ...children) => {
  const node = document.createElement(tag);
  node.className = classes;
  node.append(...children.filter((child) => typeof child === "string" || child instanceof Node));
  return node;
};

/** @type {(node: HTMLElement, attributes: Record<string, string>) => HTMLElement} */
export const withAttributes = (node, attributes) => {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
};

/** @type {(key: string, node: HTMLElement) => HTMLElement} Identifies an element among its siblings at each refresh. */
export const keyed = (key, node) => withAttributes(node, { "data-key": key });

/** @type {(state: string, tone?: string) => Node} */
export const badge = (state, tone = TONES[state] ?? "bad") => element("span", `badge ${tone}`, state);

/** @type {(value: number) => string} */
export const whole = (value) => value.toLocaleString("en");

/** @type {(value: number, noun: string) => string} */
export const count = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @type {(value: number) => string} */
export const short = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @type {(size: number) => string} */
export const bytes = (size) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
};

/** @type {(millis: number) => string} */
export const duration = (millis) => {
  const seconds = Math.max(0, millis) / 1000;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
};
