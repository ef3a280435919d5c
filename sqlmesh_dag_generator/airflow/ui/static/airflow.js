// All that the page knows of Airflow's own UI, in whose frame it is shown.

const isFramed = parent !== window;
const root = new URL("../../../", location.href);
const FORM = "sqlmesh_form";

const path = (...parts) => new URL(parts.map(encodeURIComponent).join("/"), root);

export const logUrl = ({ dag, run, task }) => path("dags", dag, "runs", run, "tasks", task);

// Airflow has no URL for a trigger form. This one opens that DAG's tab, which then opens the form.
export function formUrl(dag, conf) {
  const url = path("dags", dag, "plugin", "sqlmesh");
  url.searchParams.set(FORM, JSON.stringify(conf));
  return url;
}

// A link in the frame cannot replace the page around it, so Airflow's router is told instead.
function follow(event) {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const isHere = link.pathname === parent.location.pathname;
  parent.history.pushState(null, "", link.href);
  if (isHere) openForm();
  else parent.dispatchEvent(new PopStateEvent("popstate"));
}

async function appearing(selector) {
  for (let tries = 0; tries < 100; tries++) {
    const found = parent.document.querySelector(selector);
    if (found) return found;
    await new Promise((wake) => setTimeout(wake, 100));
  }
  return null;
}

// It fills the form in, and leaves sending it to the person.
async function openForm() {
  const conf = new URLSearchParams(parent.location.search).get(FORM);
  if (!conf) return;
  parent.history.replaceState(parent.history.state, "", parent.location.pathname);
  (await appearing('[data-testid="trigger-dag-button"]'))?.click();
  for (const [key, value] of Object.entries(JSON.parse(conf))) {
    const field = await appearing(`#element_${CSS.escape(key)}`);
    if (!field) continue;
    // Past React's own setter, which would hide the change from it.
    Object.getOwnPropertyDescriptor(Object.getPrototypeOf(field), "value").set.call(field, value);
    field.dispatchEvent(new parent.Event("input", { bubbles: true }));
    await new Promise((wake) => setTimeout(wake, 50));
  }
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
  if (!isFramed) return;
  followTheme();
  document.addEventListener("click", follow);
  openForm();
}
