// Chooses the page, reads its data, and says so if that fails.

import { dagId, get, joinAirflow, shown } from "./airflow.js";
import { element } from "./drawing.js";
import { button } from "./parts.js";

const PAUSE_MS = 10_000;
const byId = (id) => document.getElementById(id);

function chosen() {
  if (dagId === "~") return { view: "overview", route: "overview" };
  const task = new URLSearchParams(location.search).get("task");
  const model = shown().get("model");
  if (task || model) return { view: "model", route: "model", query: task ? { task } : { model } };
  return { view: "status", route: "models" };
}

const { view, route, query } = chosen();
let isSettled = true;

async function refresh() {
  try {
    const [{ draw }, data] = await Promise.all([import(`./${view}.js`), get(dagId, route, query)]);
    const hadFocus = document.activeElement.id;
    const page = draw(data, refresh);
    byId("headline").textContent = page.headline;
    byId("content").replaceChildren(...page.content.filter(Boolean));
    byId("trouble").replaceChildren();
    if (hadFocus) byId(hadFocus)?.focus();
    isSettled = !page.isChanging;
  } catch (error) {
    if (!byId("content").childElementCount) byId("headline").textContent = "SQLMesh";
    // A browser does not ask twice for a script that it has failed to get.
    const again = error instanceof TypeError ? () => location.reload() : refresh;
    const words = `The page could not be read. ${error.message} `;
    byId("trouble").replaceChildren(element("p", {}, words, button("Try again", again)));
    isSettled = true;
  }
}

// While something is about to change, and unless that would take the keyboard's place away.
function followRun() {
  const isInUse = document.hasFocus() && document.activeElement !== document.body;
  if (!isSettled && !isInUse && !document.hidden && !document.querySelector("dialog")) refresh();
}

setInterval(followRun, PAUSE_MS);
joinAirflow();
refresh();
