// The page across DAGs.

import { tabUrl } from "./airflow.js";
import { counted, element, seconds } from "./drawing.js";
import { button, deploys, modelLink, quiet, section, table } from "./parts.js";
import { DAY_CHOICES, fittingDays, modelTable } from "./rows.js";

function ofOwner({ owner, count, rows }, now, refresh) {
  const dagLink = (row) => element("a", { href: tabUrl(row.dag, owner ? { owner } : {}) }, row.dag);
  const days = fittingDays(rows, now, Object.keys(DAY_CHOICES).map(Number));
  const rest = count - rows.length;
  return element(
    "details",
    { open: "" },
    element("summary", {}, `${owner ?? "No owner"}: ${counted(count, "model")}`),
    modelTable(rows, now, days, ["DAG", dagLink], refresh),
    quiet(rest && `And ${counted(rest, "more model")}, which the DAGs' own tabs list.`),
  );
}

function timings(title, models, ifEmpty) {
  const line = (model) => [
    modelLink(model),
    seconds(model.latest_ms),
    model.usual_ms === null ? "" : seconds(model.usual_ms),
    model.dag,
  ];
  return section(title, table(["Model", "Latest batch", "Usually", "DAG"], models.map(line), ifEmpty));
}

export const draw = (page, refresh) => ({
  headline: page.headline,
  content: [
    element("p", { class: "quiet" }, ["Times are in UTC.", ...page.obstacles, ""].join(" ")),
    button("Refresh", refresh, { id: "refresh" }),
    section(
      "Behind, by owner",
      ...page.owners.map((owner) => ofOwner(owner, page.now, refresh)),
      !page.owners.length && quiet("Nothing is behind."),
    ),
    timings("Slowest", page.slowest, "No model has been loaded yet."),
    timings("Got slower", page.slower, "No model took much longer than it usually does."),
    deploys(page.deploys),
  ],
  isChanging: page.owners.some(({ rows }) => rows.some((row) => row.state === "loading")),
});
