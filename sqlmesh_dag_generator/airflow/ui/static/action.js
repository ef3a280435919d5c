// Restate and Fill: a dialog that shows what they will touch, and then starts the run.

import { get, runUrl, trigger } from "./airflow.js";
import { DAY, counted, element, moment, spans } from "./drawing.js";
import { button, quiet, table } from "./parts.js";

const MOST_LISTED = 200;
const TITLES = { restate: "Restate", fill: "Fill" };

// All that it lacks, or the last day that it has.
function usualRange(row, action) {
  if (action === "fill") return [row.gaps[0][0], row.gaps.at(-1)[1]];
  const [start, end] = row.loaded.at(-1);
  return [Math.max(start, end - DAY), end];
}

export function actionButton(row, action, onStarted, range) {
  const open = () => openDialog(row, action, range ?? usualRange(row, action), onStarted);
  const label = `${TITLES[action]} ${range ? spans([range]) : row.name}`;
  return button(TITLES[action], open, { "aria-label": label });
}

function impact(preview) {
  const touched = preview.models.filter((model) => model.spans.length);
  const intervals = touched.reduce((sum, model) => sum + model.intervals, 0);
  const rows = preview.models.slice(0, MOST_LISTED).map((model) => [
    model.name,
    model.is_whole ? "all" : spans(model.spans),
    model.is_whole || !model.intervals ? "" : String(model.intervals),
    model.how,
  ]);
  const total = `${counted(touched.length, "model")} and ${counted(intervals, "interval")}`;
  const rest = preview.models.length - rows.length;
  return [
    element("p", {}, `A run of the DAG ${preview.dag} will touch ${total}.`),
    !preview.heeds_window && quiet("That DAG loads all that these models lack, whatever the range."),
    table(["Model", "Time", "Intervals", "What happens"], rows),
    quiet(rest && `And ${counted(rest, "more model")}.`),
  ].filter(Boolean);
}

function openDialog(row, action, range, onStarted) {
  const fields = range.map((time) =>
    element("input", { type: "datetime-local", value: moment(time).replace(" ", "T") }),
  );
  const outcome = element("div", { class: "outcome", "aria-live": "polite" });
  const say = (...parts) => outcome.replaceChildren(element("p", {}, ...parts));
  let preview;
  let asked = 0;
  let hasStarted = false;

  async function look() {
    const mine = ++asked;
    const [start, end] = fields.map((field) => Math.max(Date.parse(`${field.value}Z`), 0));
    confirm.disabled = true;
    if (Number.isNaN(start + end)) return say("Give a start and an end.");
    say("Working out what it will touch…");
    try {
      const found = await get(row.dag, "preview", { row: row.id, action, start, end });
      if (mine !== asked) return;
      if (found.obstacle) return say(found.obstacle);
      preview = found;
      outcome.replaceChildren(...impact(found));
      confirm.disabled = false;
    } catch (error) {
      if (mine === asked) say(`${error.message} `, button("Try again", look));
    }
  }

  async function start() {
    for (const control of [confirm, ...fields]) control.disabled = true;
    try {
      const run = await trigger(preview.dag, preview.conf);
      const link = element("a", { href: runUrl(preview.dag, run.dag_run_id) }, run.dag_run_id);
      say("The run ", link, ` of ${preview.dag} has started.`);
      hasStarted = true;
      confirm.hidden = true;
      close.textContent = "Close";
    } catch (error) {
      for (const field of fields) field.disabled = false;
      say(`The run was not confirmed. ${error.message} `, button("Try again", look));
    }
    close.focus();
  }

  const confirm = button(TITLES[action], start, { class: "primary" });
  const close = button("Cancel", () => dialog.close());
  const title = `${TITLES[action]} ${row.name}`;
  const labelled = ["From", "Until"].map((w, i) => element("label", {}, `${w} (UTC) `, fields[i]));
  const dialog = element(
    "dialog",
    { "aria-label": title },
    element("h2", {}, title),
    element("div", { class: "controls" }, ...labelled),
    outcome,
    element("div", { class: "actions" }, confirm, close),
  );
  for (const field of fields) field.addEventListener("input", look);
  dialog.addEventListener("close", () => {
    dialog.remove();
    if (hasStarted) onStarted();
  });
  document.body.append(dialog);
  dialog.showModal();
  look();
}
