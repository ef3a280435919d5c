// All that the pages know of Airflow: its API, and the UI in whose frame they are shown.

const root = new URL("../../../", location.href);
const path = (...parts) => new URL(parts.map(encodeURIComponent).join("/"), root);

export const dagId = decodeURIComponent(location.pathname.split("/").at(-2));

export const runUrl = (dag, run) => path("dags", dag, "runs", run);

export const logUrl = ({ dag, run, task }) => path("dags", dag, "runs", run, "tasks", task);

export function tabUrl(dag, query = {}) {
  const url = path("dags", dag, "plugin", "sqlmesh");
  url.search = new URLSearchParams(query);
  return url;
}

// What a page shows is in the address that the person sees, so that reloading and Back keep it.
export const shown = () => new URLSearchParams(parent.location.search);

export function remember(values) {
  const url = new URL(parent.location.href);
  for (const [key, value] of Object.entries(values)) {
    if (value) url.searchParams.set(key, value);
    else url.searchParams.delete(key);
  }
  parent.history.replaceState(parent.history.state, "", url);
}

const REFUSALS = {
  401: "Your session has ended. Log in to Airflow again.",
  403: "You do not have the right to do this.",
};

async function ask(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("Airflow did not answer.");
  });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  const why = typeof detail === "string" ? `: ${detail}` : ".";
  throw new Error(REFUSALS[response.status] ?? `Airflow answered with ${response.status}${why}`);
}

export const get = (dag, route, query = {}) =>
  ask(`${path("sqlmesh", "dags", dag, route)}?${new URLSearchParams(query)}`);

// As the user, whose cookie goes with it. Airflow checks the right, and logs who has asked.
export const trigger = (dag, conf) =>
  ask(path("api", "v2", "dags", dag, "dagRuns"), {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ conf, logical_date: null }),
  });

// A link in the frame cannot replace the page around it, so Airflow's router is told instead.
function follow(event) {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  parent.history.pushState(null, "", link.getAttribute("href"));
  parent.dispatchEvent(new parent.PopStateEvent("popstate"));
}

// Airflow keeps the frame if only the query of its address changes.
function followAddress() {
  const here = parent.location.pathname;
  const reload = () => parent.location.pathname === here && location.reload();
  parent.addEventListener("popstate", reload);
  addEventListener("pagehide", () => parent.removeEventListener("popstate", reload));
}

function followTheme() {
  const theirs = parent.document.documentElement;
  const copy = () => {
    document.documentElement.className = theirs.classList.contains("dark") ? "dark" : "light";
  };
  new MutationObserver(copy).observe(theirs, { attributeFilter: ["class"] });
  copy();
}

export function joinAirflow() {
  if (parent === window) return;
  followTheme();
  followAddress();
  document.addEventListener("click", follow);
}
