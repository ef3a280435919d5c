// A model's intervals, a line for each month, in which a range can be chosen.

import { actionButton } from "./action.js";
import { DAY, element, moment, span } from "./drawing.js";
import { button, quiet } from "./parts.js";

const HOUR = DAY / 24;
const MONTHS = 6;
const SIGNS = { failed: "✕", missing: "!" };

const overlap = (all, [from, to]) => all.some(([start, end]) => start < to && from < end);

const kindOf = (row, range) =>
  Object.entries({ failed: row.failed, missing: row.gaps, loaded: row.loaded }).find(([, all]) =>
    overlap(all, range),
  )?.[0] ?? "not due";

function monthStart(time, ahead = 0) {
  const date = new Date(time);
  return Date.UTC(date.getUTCFullYear(), date.getUTCMonth() + ahead);
}

function* steps(start, end, length) {
  for (let time = start; time < end; time += length) yield [time, time + length];
}

// Buttons for `lines` of ranges, with one stop for the Tab key. Shift widens the choice.
function grid(row, title, lines, words, onChoice) {
  const cells = [];
  let anchor;

  function choose(index, widens) {
    if (!widens || anchor === undefined) anchor = index;
    const [first, last] = [Math.min(anchor, index), Math.max(anchor, index)];
    cells.forEach(({ node }, at) => {
      node.setAttribute("aria-pressed", first <= at && at <= last);
      node.tabIndex = at === index ? 0 : -1;
    });
    cells[index].node.focus();
    onChoice([cells[first].range[0], cells[last].range[1]]);
  }

  function cell(range, line, place) {
    const [index, kind] = [cells.length, kindOf(row, range)];
    const label = `${words(range[0])}: ${kind}`;
    const attributes = { "data-kind": kind, "aria-label": label, title: label, "aria-pressed": false };
    const node = button(SIGNS[kind] ?? "", (event) => choose(index, event.shiftKey), attributes);
    node.tabIndex = -1;
    node.addEventListener("keydown", (event) => {
      const within = (other) => cells.findLastIndex((c) => c.line === other && c.place <= place);
      const next = {
        ArrowLeft: index - 1,
        ArrowRight: index + 1,
        ArrowUp: within(line - 1),
        ArrowDown: within(line + 1),
      }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      anchor ??= index;
      if (cells[next]) choose(next, event.shiftKey);
    });
    cells.push({ node, range, line, place });
    return node;
  }

  const drawn = lines.map(([name, ranges], line) =>
    element("div", {}, element("span", { class: "quiet" }, name), ...ranges.map((r, i) => cell(r, line, i))),
  );
  (cells.findLast(({ node }) => node.dataset.kind !== "not due") ?? cells.at(-1)).node.tabIndex = 0;
  return element("div", { class: "calendar", role: "group", "aria-label": title }, ...drawn);
}

export function calendar(row, schedule, now, refresh) {
  const [days, hours] = [element("div"), element("div")];
  const choice = element("div", { class: "actions", "aria-live": "polite" });
  const first = monthStart(Math.min(schedule.first, row.loaded[0]?.[0] ?? now, now));
  const hasHours = !["day", "month", "year"].includes(schedule.unit);
  let months = 0;

  function offer(range) {
    const applies = { fill: overlap(row.gaps, range), restate: overlap(row.loaded, range) };
    const actions = row.actions.filter((action) => applies[action]);
    const buttons = actions.map((action) => actionButton(row, action, refresh, range));
    const none = !applies.fill && !applies.restate && quiet("Nothing is loaded or due in this time.");
    choice.replaceChildren(...[element("span", {}, span(range)), ...buttons, none].filter(Boolean));
  }

  function chooseDays(range) {
    const isOneDay = hasHours && range[1] - range[0] === DAY;
    const line = ["Hours", [...steps(...range, HOUR)]];
    hours.replaceChildren(...(isOneDay ? [grid(row, "Hours", [line], moment, offer)] : []));
    offer(range);
  }

  function showMore() {
    months += MONTHS;
    const starts = Array.from({ length: months }, (_, back) => monthStart(now, -back));
    const lines = starts
      .filter((start) => start >= first)
      .toReversed()
      .map((start) => [moment(start).slice(0, 7), [...steps(start, Math.min(monthStart(start, 1), now), DAY)]]);
    const numbers = Array.from({ length: 31 }, (_, day) => element("span", {}, String(day + 1)));
    days.replaceChildren(
      element("div", { class: "calendar quiet", "aria-hidden": true }, element("div", {}, element("span"), ...numbers)),
      grid(row, "Days", lines, (time) => moment(time).slice(0, 10), chooseDays),
    );
    earlier.hidden = starts.at(-1) <= first;
  }

  const earlier = button("Earlier months", showMore);
  showMore();
  const help = "Green is loaded, ! is missing and ✕ has failed. Choose a day, and with Shift a range.";
  return [quiet(help), earlier, days, hours, choice];
}
