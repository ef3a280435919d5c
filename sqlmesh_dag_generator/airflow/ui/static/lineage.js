// A model's columns, and the drawing of where one comes from and where it goes.

import { dagId, get, remember, shown, tabUrl } from "./airflow.js";
import { element, shape } from "./drawing.js";
import { button, quiet, table } from "./parts.js";

const BOX = { width: 176, height: 36 };
const STEP = { x: 216, y: 46 };
const LETTERS = 26;

const shortened = (name) => (name.length > LETTERS ? `…${name.slice(1 - LETTERS)}` : name);

function box(node) {
  const side = ["Upstream: ", "", "Downstream: "][Math.sign(node.layer) + 1];
  const column = node.column ?? "unknown columns";
  const label = `${side}${column} of ${node.model}`;
  const kind = node.layer ? (node.column ? "" : "unknown") : "chosen";
  const parts = [
    shape("title", {}, label),
    shape("rect", { x: node.x, y: node.y, ...BOX, rx: 4, class: kind }),
    shape("text", { x: node.x + 6, y: node.y + 14, class: "owner" }, shortened(node.model)),
    shape("text", { x: node.x + 6, y: node.y + 29 }, shortened(column)),
  ];
  if (!node.fqn || !node.layer) return shape("g", { role: "img", "aria-label": label }, ...parts);
  const href = tabUrl(dagId, { model: node.fqn, ...(node.column && { column: node.column }) });
  return shape("a", { href, "aria-label": label }, ...parts);
}

function edge(from, to) {
  const [x1, y1, x2, y2] = [from.x + BOX.width, from.y + BOX.height / 2, to.x, to.y + BOX.height / 2];
  const d = `M${x1} ${y1}C${x1 + 24} ${y1} ${x2 - 24} ${y2} ${x2} ${y2}m-5 -3l5 3l-5 3`;
  return shape("path", { d, class: from.column && to.column ? "" : "unknown" });
}

function drawing({ nodes, edges }) {
  const layers = Map.groupBy(nodes, (node) => node.layer);
  const leftmost = Math.min(...layers.keys());
  for (const [layer, own] of layers) {
    own.forEach((node, place) => {
      Object.assign(node, { x: 2 + (layer - leftmost) * STEP.x, y: 2 + place * STEP.y });
    });
  }
  const width = Math.max(...nodes.map((node) => node.x)) + BOX.width + 2;
  const height = Math.max(...nodes.map((node) => node.y)) + BOX.height + 2;
  const boxes = nodes.toSorted((a, b) => a.layer - b.layer).map(box);
  return shape("svg", { width, height }, ...edges.map(([a, b]) => edge(nodes[a], nodes[b])), ...boxes);
}

export function columns(model, { types, descriptions = {}, why_unknown: whyUnknown }) {
  const frame = element("div", { class: "lineage", role: "group", "aria-label": "Column lineage" });
  const buttons = new Map();
  let chosen;

  async function trace(column, scrolls) {
    chosen = column;
    for (const [name, node] of buttons) node.setAttribute("aria-pressed", name === column);
    try {
      const found = await get(dagId, "lineage", { model, column });
      if (column !== chosen) return;
      const cut = found.is_cut && quiet("Only the nearest are drawn. Follow a column to see more.");
      frame.replaceChildren(...[drawing(found), cut].filter(Boolean));
      frame.scrollLeft = found.nodes.find((node) => !node.layer).x - (frame.clientWidth - BOX.width) / 2;
    } catch (error) {
      frame.replaceChildren(`${error.message} `, button("Try again", () => trace(column)));
    }
    if (scrolls) frame.scrollIntoView({ block: "nearest" });
  }

  for (const name of Object.keys(types)) {
    const choose = () => {
      remember({ column: name });
      trace(name, true);
    };
    buttons.set(name, button(name, choose, { class: "plain", "aria-pressed": false }));
  }
  const asked = buttons.has(shown().get("column"));
  if (buttons.size) trace(asked ? shown().get("column") : [...buttons.keys()][0], asked);
  const described = (name) => (Object.hasOwn(descriptions, name) ? descriptions[name] : "");
  const rows = [...buttons].map(([name, node]) => [node, types[name], described(name)]);
  return [
    whyUnknown && element("p", {}, `Its column lineage is unknown. ${whyUnknown}`),
    frame,
    table(["Column", "Type", "Description"], rows, "Its columns are not known."),
  ];
}
