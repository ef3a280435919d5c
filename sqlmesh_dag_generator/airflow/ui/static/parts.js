// What several pages have: buttons, tables, links and the list of deploys.

import { logUrl, runUrl, tabUrl } from "./airflow.js";
import { element, moment } from "./drawing.js";

export function button(words, onClick, attributes = {}) {
  const node = element("button", { type: "button", ...attributes }, words);
  node.addEventListener("click", onClick);
  return node;
}

export const quiet = (words) => words && element("div", { class: "quiet" }, words);

export const section = (title, ...children) =>
  element("section", { "aria-label": title }, element("h2", {}, title), ...children);

// Each cell is text, a node or a list of them. The first names its row.
export function table(heads, rows, ifEmpty) {
  if (!rows.length) return element("p", { class: "quiet" }, ifEmpty);
  const cell = (content, index) =>
    element(index ? "td" : "th", index ? {} : { scope: "row" }, ...[content].flat());
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, ...heads.map((h) => element("th", { scope: "col" }, h)))),
    element("tbody", {}, ...rows.map((cells) => element("tr", {}, ...cells.map(cell)))),
  );
}

export const modelLink = ({ dag, fqn, name }) =>
  element("a", { href: tabUrl(dag, { model: fqn }) }, name);

export function logLink(log) {
  const label = `Log of ${log.task}`;
  return element("a", { href: logUrl(log), "aria-label": label, title: label }, "Log");
}

export function deploys(entries) {
  const line = (entry) => {
    const changes = Object.entries(entry.models).map(([name, how]) => `${name} (${how})`);
    const more = entry.count > changes.length ? ` and ${entry.count - changes.length} more` : "";
    const run = entry.run_id && element("a", { href: runUrl(entry.dag_id, entry.run_id) }, entry.dag_id);
    return [
      moment(Date.parse(entry.at)),
      [entry.action, quiet(entry.environment !== "prod" && entry.environment)],
      changes.join(", ") + more,
      entry.commit?.slice(0, 10),
      [run, quiet(entry.triggered_by && `by ${entry.triggered_by}`)],
      entry.approved_by,
    ];
  };
  const heads = ["When", "What", "Models", "Commit", "Run", "Approved by"];
  return section("Deploys", table(heads, entries.map(line), "No task has deployed a change."));
}
