// Drawing the view that the URL names, and following rows that are still coming.
"use strict";

const POLL_MS = 1000;
// Beyond this many rows, new ones do not disturb someone who has scrolled far.
const MAX_REFRESHED_ROWS = 600;

const scroller = document.querySelector("main");
// The view that is drawn, apart from its open photo.
let drawnView = null;

function showAlert(text) {
  byId("alert").hidden = !text;
  byId("alert").textContent = text;
}

// The back button, and reloading, return to the same place in the grid.
function rememberPlace() {
  history.replaceState({ ...history.state, rows: grid.rows.length, top: scroller.scrollTop }, "");
}

async function showView() {
  if (!overview) return;
  const view = `${viewWith({ photo: null })}`;
  if (view !== drawnView) {
    drawnView = view;
    const place = history.state;
    if (!currentView().has("photo")) showPhoto();
    drawControls();
    await loadResults(place?.rows ?? 0, false);
    if (view !== drawnView) return;
    scroller.scrollTop = place?.top ?? 0;
  }
  showPhoto();
}

async function loadResults(count, isQuiet) {
  const isMatrix = currentView().get("tab") === "confusion";
  byId("confusion").hidden = !isMatrix;
  if (isMatrix) clearGrid();
  else confusionRequest();
  const loading = isMatrix ? loadConfusion(isQuiet) : loadGrid(count, isQuiet);
  // The rows go first, unless they are slow to come.
  Promise.race([loading, new Promise((resolve) => setTimeout(resolve, 200))]).then(loadFilters);
  await loading;
}

function drawControls() {
  const view = currentView();
  const tab = view.get("tab");
  const tabs = [
    [null, "Photos"],
    overview.has_embeddings && ["duplicates", "Duplicates"],
    overview.has_truth && ["confusion", "Confusion matrix"],
  ];
  const links = tabs.filter(Boolean).map(([key, name]) => {
    const dropped = {
      photo: null,
      like: null,
      text: null,
      truth: null,
      predicted: null,
      mistakes: null,
    };
    return viewLink(
      { "aria-current": String(key === tab), "data-id": name },
      { ...dropped, tab: key },
      name,
    );
  });
  fill(byId("tabs"), links);
  byId("tabs").hidden = links.length < 2;
  byId("word-search").hidden = !overview.has_text;
  byId("downloads").hidden = tab === "confusion";
  byId("download-csv").href = `selection.csv?${view}`;
  byId("download-list").href = `selection.txt?${view}`;
  if (byId("words").dataset.shown !== (view.get("text") ?? "")) {
    byId("words").value = byId("words").dataset.shown = view.get("text") ?? "";
  }
  drawOrders(view);
  drawChips();
}

function drawOrders(view) {
  const orders = [["", "Input order"]];
  if (overview.score_range)
    orders.push(["-score", "Most confident first"], ["score", "Least confident first"]);
  for (const { name } of overview.columns)
    orders.push([`-+${name}`, `${name}, highest first`], [`+${name}`, `${name}, lowest first`]);
  const select = byId("sort");
  if (select.length !== orders.length)
    fill(
      select,
      orders.map(([value, name]) => element("option", { value }, name)),
    );
  select.value = view.get("sort") ?? "";
  select.hidden = orders.length < 2 || ["tab", "like", "text"].some((key) => view.has(key));
}

function drawOverview() {
  const { title, model, rows, failed, job, is_loading } = overview;
  document.title = `${title} – Shoal`;
  document.body.dataset.kind = overview.kind;
  byId("title").textContent = title;
  byId("summary").textContent = [counted(rows, "row"), failed && `${grouped(failed)} failed`, model]
    .filter(Boolean)
    .join(" · ");
  const isUnfinished = job && job.state !== "done";
  byId("progress").hidden = !(is_loading || isUnfinished);
  const [bar, words] = byId("progress").children;
  if (isUnfinished) {
    Object.assign(bar, { max: job.total || 1, value: job.done });
    const pace =
      job.state === "running" &&
      job.eta_s !== null &&
      `${rounded(job.rate)} a second, ${clockTime(Math.round(job.eta_s))} to go`;
    words.textContent = [
      `Job ${job.state}: ${grouped(job.done)} of ${grouped(job.total)}`,
      pace,
      job.error,
    ]
      .filter(Boolean)
      .join(" · ");
  } else {
    bar.removeAttribute("value");
    words.textContent = `Reading the rows: ${grouped(rows)} so far`;
  }
}

async function followOverview() {
  const earlier = overview;
  try {
    overview = await ask("status", {});
  } catch (error) {
    showAlert(error.message);
    return error.message === STOPPED || setTimeout(followOverview, POLL_MS);
  }
  showAlert(overview.fault);
  drawOverview();
  if (!earlier) {
    await showView();
  } else if (earlier.version !== overview.version || !overview.is_loading) {
    drawControls();
    await grid.loading?.catch(() => {});
    if (grid.rows.length <= MAX_REFRESHED_ROWS) await loadResults(grid.rows.length, true);
    else loadFilters();
  }
  if (overview.is_loading) setTimeout(followOverview, POLL_MS);
}

byId("sort").addEventListener("change", (event) => go({ sort: event.target.value }));
byId("word-search").addEventListener("submit", (event) => {
  event.preventDefault();
  go({ text: byId("words").value.trim(), like: null, tab: null });
});
byId("words").addEventListener("input", (event) => event.target.value || go({ text: null }));

// What a search needs is loaded as soon as one is likely. The search itself reports any fault.
const prepareSearch = (query) => overview.has_embeddings && ask("prepare", query).catch(() => {});
byId("words").addEventListener("focus", () => prepareSearch({ words: "" }), { once: true });
byId("grid").addEventListener("click", () => prepareSearch({}), { once: true });

byId("show-filters").addEventListener("click", (event) => {
  event.target.ariaExpanded = document.body.classList.toggle("filtering");
});
byId("skip").addEventListener("click", (event) => {
  event.preventDefault();
  (byId("results").querySelector(".tile, #confusion:not([hidden]) a") ?? byId("results")).focus();
});
byId("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const root = document.documentElement;
  root.dataset.theme = sessionStorage.theme =
    (root.dataset.theme || system) === "dark" ? "light" : "dark";
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select") || byId("photo").open) return;
  event.preventDefault();
  [...document.querySelectorAll('input[type="search"]')]
    .find((input) => input.checkVisibility())
    ?.focus();
});
scroller.addEventListener("scroll", debounced(rememberPlace, 300));
addEventListener("popstate", showView);

document.documentElement.dataset.theme = sessionStorage.theme ?? "";
followOverview();
