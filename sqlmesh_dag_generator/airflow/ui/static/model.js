// A model's page.

import { dagId, tabUrl } from "./airflow.js";
import { calendar } from "./calendar.js";
import { counted, element, moment, seconds, spans } from "./drawing.js";
import { columns } from "./lineage.js";
import { button, deploys, logLink, quiet, section, table } from "./parts.js";
import { reason, state } from "./rows.js";

const BYTES = new Intl.NumberFormat("en", {
  notation: "compact",
  style: "unit",
  unit: "byte",
  unitDisplay: "narrow",
});
const bytes = (count) => BYTES.format(count).replace("BB", "GB");
const known = (value, words) => (value === null ? "" : words(value));
const bad = (words) => element("div", { class: "bad" }, words);

function loads(tries) {
  const hasBytes = tries.some((load) => load.bytes !== null);
  const line = (load) => [
    [moment(load.at), " ", logLink(load.log)],
    [spans(load.loaded), load.failed.length && bad(`Failed: ${spans(load.failed)}`)],
    known(load.rows, (rows) => rows.toLocaleString("en")),
    known(load.duration_ms, seconds),
    ...(hasBytes ? [known(load.bytes, bytes)] : []),
    [load.cause, load.failed.length && bad(load.why), load.warning && element("div", { class: "warn" }, load.warning)],
  ];
  const heads = ["When", "Time", "Rows", "Took", ...(hasBytes ? ["Bytes"] : []), "Why it ran"];
  return section("Loads", table(heads, tries.map(line), "No recent run has loaded it."));
}

function audits(tries) {
  const line = (name) => {
    const ran = tries.filter((load) => name in load.failing_rows);
    const outcome = (load) => {
      const rows = load.failing_rows[name];
      if (!rows) return { sign: "✓", kind: "good", words: "passed" };
      const found = counted(rows, "row");
      return load.audits.includes(name)
        ? { sign: "✕", kind: "bad", words: `failed on ${found}` }
        : { sign: "!", kind: "warn", words: `warned of ${found}` };
    };
    const marks = ran.toReversed().map((load) => {
      const { sign, kind, words } = outcome(load);
      const label = `${moment(load.at)}: ${words}`;
      return element("span", { class: kind, role: "img", "aria-label": label, title: label }, `${sign} `);
    });
    // The table lasts until the model has loaded that time.
    const kept = ran[0].audits.includes(name) && ran[0].rejected_table;
    const rejected = kept && element("div", {}, "The rejected rows: ", element("code", {}, `SELECT * FROM ${kept}`));
    return [name, marks, [`It ${outcome(ran[0]).words} at ${moment(ran[0].at)}.`, rejected]];
  };
  const names = [...new Set(tries.flatMap((load) => Object.keys(load.failing_rows)))].sort();
  const heads = ["Audit", "Over time", "Latest"];
  return section("Audits", table(heads, names.map(line), "No audit has run in those loads."));
}

export function draw(page, refresh) {
  const back = element("a", { href: tabUrl(dagId) }, `All models of ${dagId}`);
  if (page.absent) return { headline: page.absent, content: [element("p", {}, back)] };
  const { row, schedule } = page;
  const facts = [page.kind, schedule?.cron, row?.owner, "Times are in UTC"].filter(Boolean);
  const now = row
    ? [element("div", {}, ...state(row)), element("div", {}, ...reason(row, refresh))]
    : [quiet("This DAG does not load it.")];
  return {
    headline: page.name,
    content: [
      element("p", { class: "quiet" }, `${facts.join(" · ")} · `, back),
      element("div", { class: "now" }, ...now, button("Refresh", refresh, { id: "refresh" })),
      row && quiet(page.obstacles.join(" ")),
      schedule && section("Intervals", ...calendar(row, schedule, page.now, refresh)),
      row && loads(page.loads),
      row && audits(page.loads),
      deploys(page.deploys),
      section("Columns", ...columns(page.fqn, page.columns)),
    ],
    isChanging: row?.state === "loading",
  };
}
