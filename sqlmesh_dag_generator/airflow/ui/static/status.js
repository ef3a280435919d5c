// The DAG's tab: a row for each model, the worst first.

import { dagId, get, remember, shown } from "./airflow.js";
import { charts, element, legend } from "./drawing.js";
import { button, quiet } from "./parts.js";
import { DAY_CHOICES, fittingDays, modelTable } from "./rows.js";

const PAGE = 50;

function filterForm(summary) {
  const distinct = (values) => [...new Set(values.filter(Boolean))].sort();
  const any = (values) => [["", "any"], ...values.map((value) => [value, value])];
  const select = (name, choices, usual = "") => {
    const options = choices.map(([value, words]) => new Option(words, value));
    const node = element("select", { id: name, name }, ...options);
    node.value = choices.some(([value]) => value === shown().get(name)) ? shown().get(name) : usual;
    return node;
  };
  const name = shown().get("name") ?? "";
  const days = fittingDays(summary.rows, summary.now, Object.keys(DAY_CHOICES).map(Number));
  const controls = {
    Name: element("input", { id: "name", name: "name", type: "search", autocomplete: "off", value: name }),
    State: select("state", any(summary.states)),
    Owner: select("owner", any(distinct(summary.rows.map((row) => row.owner)))),
    Tag: select("tag", any(distinct(summary.rows.flatMap((row) => row.tags)))),
    "Time line": select("days", Object.entries(DAY_CHOICES), days),
  };
  const labelled = Object.entries(controls).map(([w, node]) => element("label", {}, `${w} `, node));
  const form = element("form", { role: "search", class: "controls" }, ...labelled);
  form.addEventListener("submit", (event) => event.preventDefault());
  return form;
}

const plain = (name) => name.replace(/["`]/g, "").trim().toLowerCase();

const matches = (row, { name, state, owner, tag }) =>
  [row.name, row.fqn].some((known) => plain(known).includes(plain(name.value))) &&
  (!state.value || row.state === state.value) &&
  (!owner.value || row.owner === owner.value) &&
  (!tag.value || row.tags.includes(tag.value));

export function draw(summary, refresh) {
  const form = filterForm(summary);
  const [list, count] = [element("div"), element("span", { role: "status" })];
  // Each model's loads, as a promise, once its row has been drawn.
  const loads = new Map();
  let most = PAGE;

  function recent(row) {
    const cell = element("div");
    loads.get(row.id).then(
      (found) => cell.append(...charts(found)),
      () => cell.append(quiet("unavailable")),
    );
    return cell;
  }

  function drawRows() {
    const matching = summary.rows.filter((row) => matches(row, form.elements));
    const visible = matching.slice(0, most);
    const ids = visible.map((row) => row.id).filter((id) => !loads.has(id));
    const answer = ids.length && get(dagId, "loads", ids.map((id) => ["row", id]));
    for (const id of ids) loads.set(id, answer.then((found) => found[id] ?? []));
    const days = Number(form.elements.days.value);
    list.replaceChildren(modelTable(visible, summary.now, days, ["Recent loads", recent], refresh));
    count.textContent = matching.length
      ? `Showing ${visible.length} of ${matching.length.toLocaleString("en")}. `
      : "No model matches.";
    more.hidden = visible.length === matching.length;
  }

  const more = button("Show more", () => {
    most += PAGE;
    drawRows();
  });
  form.append(
    button("Refresh", refresh, { id: "refresh" }),
    element("span", { class: "legend quiet" }, ...legend()),
  );
  form.addEventListener("input", ({ target }) => {
    remember({ [target.name]: target.value });
    most = PAGE;
    drawRows();
  });
  drawRows();
  const remarks = element("p", { class: "quiet" }, [...summary.remarks, ...summary.obstacles].join(" "));
  return {
    headline: summary.headline,
    content: [remarks, ...(summary.rows.length ? [form, list, element("p", {}, count, more)] : [])],
    isChanging: !summary.rows.length || summary.rows.some((row) => row.state === "loading"),
  };
}
