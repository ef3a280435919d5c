// A model's state, its reason and its actions, as the DAG's tab and the overview list them.

import { actionButton } from "./action.js";
import { element, moment, span, strip } from "./drawing.js";
import { logLink, modelLink, quiet } from "./parts.js";

const MAX_GAPS = 3;
const SIGNS = { failed: "✕", held: "‖", late: "!", "not deployed": "?", loading: "…", current: "✓" };

export const state = (row) => [
  element(
    "div",
    { class: "state", "data-state": row.state },
    element("span", { "aria-hidden": true }, `${SIGNS[row.state]} `),
    row.state,
  ),
  quiet(row.late && `${row.late} behind`),
];

export function reason(row, onStarted) {
  const gaps = row.gaps.map((gap) => quiet(`Lacks ${span(gap)}`));
  const rest = gaps.splice(MAX_GAPS);
  return [
    `${row.why} `,
    row.log && logLink(row.log),
    ...gaps,
    rest.length && element("details", {}, element("summary", {}, `${rest.length} more`), ...rest),
    element("div", { class: "actions" }, ...row.actions.map((a) => actionButton(row, a, onStarted))),
    ...row.refused.map(quiet),
  ];
}

// `last` is the heading of the last column, and a function that gives a row's cell there.
export function modelTable(rows, now, days, [title, lastCell], onStarted) {
  const cell = (name, ...content) => element("td", { class: name }, ...content);
  const line = (row) => {
    const labels = [row.owner, ...row.tags.map((tag) => `#${tag}`)].filter(Boolean).join(" ");
    const through = row.loaded.length ? `through ${moment(row.loaded.at(-1)[1])}` : "never loaded";
    return element(
      "tr",
      {},
      element("th", { scope: "row" }, element("div", {}, modelLink(row)), quiet(labels)),
      cell("status", ...state(row)),
      cell("why", ...reason(row, onStarted)),
      cell("time", strip(row, now, days), quiet(through)),
      cell("last", lastCell(row)),
    );
  };
  const heads = ["Model", "State", "Why", "Time line", title];
  return element(
    "table",
    { class: "models" },
    element("thead", {}, element("tr", {}, ...heads.map((h) => element("th", { scope: "col" }, h)))),
    element("tbody", {}, ...rows.map(line)),
  );
}

// The shortest of the choices that shows the start of every gap.
export function fittingDays(rows, now, choices) {
  const oldest = rows.reduce((least, row) => Math.min(least, row.gaps[0]?.[0] ?? now), now);
  const days = (now - oldest) / 86_400_000;
  return days > 0 ? (choices.find((choice) => choice > days) ?? choices.at(-1)) : 14;
}

export const DAY_CHOICES = { 2: "2 days", 14: "14 days", 90: "90 days", 730: "2 years" };
