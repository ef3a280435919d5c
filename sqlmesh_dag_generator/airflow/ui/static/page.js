import { formUrl, joinAirflow, logUrl } from "./airflow.js";
import { charts, element, legend, moment, span, strip } from "./drawing.js";

const PAGE = 50;
const MAX_GAPS = 3;
const PAUSE_MS = 10_000;
const SIGNS = { failed: "✕", held: "‖", late: "!", "not deployed": "?", loading: "…", current: "✓" };

const byId = (id) => document.getElementById(id);
const filters = byId("filters").elements;
let summary;
let shown = PAGE;
// Each model's loads, as a promise, once its row has been drawn.
let loads = new Map();

async function get(url) {
  const response = await fetch(url);
  if (response.status === 401) throw new Error("your session has ended. Reload Airflow to log in");
  if (!response.ok) throw new Error(`Airflow answered with the status ${response.status}`);
  return response.json();
}

function gapLine(row, gap) {
  const [start, end] = gap.map((time) => moment(time).replace(" ", "T"));
  // With its readers, unless the name itself could be taken for a selector.
  const models = /^[\w.]+$/.test(row.name) ? `${row.name}+` : row.name;
  const link = (words, dag, conf) => {
    const label = `${words} ${row.name}, ${span(gap)}`;
    return dag && element("a", { href: formUrl(dag, conf), "aria-label": label }, words);
  };
  const { backfill, restate, run } = row.forms;
  return element(
    "div",
    { class: "quiet" },
    `Lacks ${span(gap)} `,
    link("Fill", backfill, { models, start, end }) || link("Fill", run, { select: models }),
    " ",
    link("Restate", restate, { models: row.name, start, end }),
  );
}

function reason(row) {
  const label = row.log && `Log of ${row.log.task}`;
  const gaps = row.gaps.map((gap) => gapLine(row, gap));
  const rest = gaps.splice(MAX_GAPS);
  return [
    `${row.why} `,
    row.log && element("a", { href: logUrl(row.log), "aria-label": label, title: label }, "Log"),
    ...gaps,
    rest.length && element("details", {}, element("summary", {}, `${rest.length} more`), ...rest),
  ];
}

function line(row) {
  const quiet = (words) => words && element("div", { class: "quiet" }, words);
  const sign = element("span", { "aria-hidden": true }, `${SIGNS[row.state]} `);
  const recent = element("td");
  loads.get(row.id).then(
    (found) => recent.append(...charts(found)),
    () => recent.append(quiet("unavailable")),
  );
  const labels = [row.owner, ...row.tags.map((tag) => `#${tag}`)].filter(Boolean).join(" ");
  const state = element("div", { class: "state" }, sign, row.state);
  return element(
    "tr",
    { "data-state": row.state },
    element("th", { scope: "row" }, element("div", {}, row.name), quiet(labels)),
    element("td", {}, state, quiet(row.late && `${row.late} behind`)),
    element("td", {}, row.loaded.length ? moment(row.loaded.at(-1)[1]) : "never"),
    element("td", {}, strip(row, summary.now, Number(filters.days.value))),
    element("td", { class: "why" }, ...reason(row)),
    recent,
  );
}

function matches(row) {
  const { name, state, owner, tag } = filters;
  return (
    row.name.toLowerCase().includes(name.value.trim().toLowerCase()) &&
    (!state.value || row.state === state.value) &&
    (!owner.value || row.owner === owner.value) &&
    (!tag.value || row.tags.includes(tag.value))
  );
}

function askForLoads(rows) {
  const ids = rows.map((row) => row.id).filter((id) => !loads.has(id));
  if (!ids.length) return;
  const answer = get(`loads?${new URLSearchParams(ids.map((id) => ["model", id]))}`);
  for (const id of ids) loads.set(id, answer.then((found) => found[id] ?? []));
}

function draw() {
  const matching = summary.rows.filter(matches);
  const visible = matching.slice(0, shown);
  askForLoads(visible);
  byId("rows").replaceChildren(...visible.map(line));
  byId("count").textContent = matching.length
    ? `Showing ${visible.length} of ${matching.length.toLocaleString("en")}.`
    : "No model matches.";
  byId("more").hidden = visible.length === matching.length;
}

function offer(select, values) {
  const chosen = select.value;
  select.replaceChildren(new Option("any", ""), ...values.map((value) => new Option(value, value)));
  select.value = values.includes(chosen) ? chosen : "";
}

// The shortest that shows the start of every gap.
function fittingDays() {
  const oldest = Math.min(...summary.rows.map((row) => row.gaps[0]?.[0] ?? summary.now));
  const choices = [...filters.days.options].map((option) => Number(option.value));
  const days = (summary.now - oldest) / 86_400_000;
  return days > 0 ? (choices.find((choice) => choice > days) ?? choices.at(-1)) : 14;
}

async function refresh() {
  const isFirst = !summary;
  try {
    summary = await get("models");
  } catch (error) {
    byId("headline").textContent = `The status could not be read: ${error.message}.`;
    return;
  }
  const distinct = (values) => [...new Set(values.filter(Boolean))].sort();
  offer(filters.state, summary.states);
  offer(filters.owner, distinct(summary.rows.map((row) => row.owner)));
  offer(filters.tag, distinct(summary.rows.flatMap((row) => row.tags)));
  if (isFirst) filters.days.value = fittingDays();
  loads = new Map();
  byId("headline").textContent = summary.headline;
  byId("remarks").textContent = summary.remarks.join(" ");
  byId("content").hidden = !summary.rows.length;
  draw();
}

// While something is about to change, and unless that would take the keyboard's place away.
function followRun() {
  const isSettled = summary?.rows.length && !summary.rows.some((row) => row.state === "loading");
  const isInUse = document.hasFocus() && document.activeElement !== document.body;
  if (summary && !isSettled && !isInUse && !document.hidden) refresh();
}

byId("legend").append(...legend());
byId("refresh").addEventListener("click", refresh);
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").addEventListener("input", () => {
  shown = PAGE;
  draw();
});
byId("more").addEventListener("click", () => {
  shown += PAGE;
  draw();
});
setInterval(followRun, PAUSE_MS);
joinAirflow();
refresh();
