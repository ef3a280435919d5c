// Elements, the strip along time and the charts. Text only ever goes in as text.

const SVG = "http://www.w3.org/2000/svg";
export const DAY = 86_400_000;
const STRIP = 200;
// Each has a height of its own, so that no colour is needed to tell them apart.
const HEIGHTS = { axis: 1, loaded: 5, missing: 12, failed: 20 };

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

export const element = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS(SVG, tag), attributes, children);

export const moment = (millis) => new Date(millis).toISOString().slice(0, 16).replace("T", " ");

export const spans = (all) =>
  all.slice(0, 3).map(span).join(", ") + (all.length > 3 ? ` and ${all.length - 3} more` : "");

export const span = ([start, end]) => `${moment(start)} → ${moment(end)}`;

function mark(kind, x, width, title) {
  const height = HEIGHTS[kind];
  const attributes = { class: kind, x, width, y: (HEIGHTS.failed - height) / 2, height };
  return shape("rect", attributes, title && shape("title", {}, title));
}

export const legend = () =>
  ["loaded", "missing", "failed"].flatMap((kind) => [
    shape("svg", { width: 10, height: HEIGHTS.failed, "aria-hidden": true }, mark(kind, 0, 10)),
    element("span", {}, kind),
  ]);

export function strip(row, now, days) {
  const from = now - days * DAY;
  const x = (time) => (STRIP * (Math.min(Math.max(time, from), now) - from)) / (now - from);
  const parts = Object.entries({ loaded: row.loaded, missing: row.gaps, failed: row.failed })
    .flatMap(([kind, spans]) => spans.map((each) => ({ kind, each, words: `${kind} ${span(each)}` })))
    .filter(({ each }) => each[1] > from);
  const marks = parts.map(({ kind, each, words }) => {
    const width = Math.max(x(each[1]) - x(each[0]), 3);
    return mark(kind, x(each[1]) - width, width, words);
  });
  const label = parts.map(({ words }) => words).join("; ") || "nothing in this time";
  const size = { viewBox: `0 0 ${STRIP} ${HEIGHTS.failed}`, preserveAspectRatio: "none" };
  const attributes = { class: "strip", ...size, role: "img", "aria-label": label };
  return shape("svg", attributes, mark("axis", 0, STRIP), ...marks);
}

export function seconds(millis) {
  if (millis >= 120_000) return `${(millis / 60_000).toFixed(1)} min`;
  return millis < 1000 ? `${millis} ms` : `${(millis / 1000).toFixed(1)} s`;
}

export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const rows = (count) => counted(count, "row");

function chart(loads, key, words) {
  const known = loads.filter((load) => load[key] !== null);
  if (!known.length) return element("div", { class: "quiet" }, "no row count");
  const most = Math.max(...known.map((load) => load[key]), 1);
  const bars = known.map((load, index) => {
    const height = 1 + (11 * load[key]) / most;
    const x = 60 - 3 * (known.length - index);
    const title = shape("title", {}, `${moment(load.at)}: ${words(load[key])}`);
    return shape("rect", { class: "bar", x, y: 12 - height, width: 2, height }, title);
  });
  const label = known.map((load) => words(load[key])).join(", ");
  return element(
    "div",
    { class: "chart quiet" },
    shape("svg", { width: 60, height: 12, role: "img", "aria-label": label }, ...bars),
    words(known.at(-1)[key]),
  );
}

export const charts = (loads) =>
  loads.length
    ? [chart(loads, "rows", rows), chart(loads, "duration_ms", seconds)]
    : [element("span", { class: "quiet" }, "none")];
