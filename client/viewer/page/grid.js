// The grid of thumbnails, which loads more rows as it is scrolled.
"use strict";

const PAGE_ROWS = 120;
const MAX_PAGE_ROWS = 2000;
const PENDING_MS = 400;
const PENDING_STAGES = {
  reading: "Reading the embeddings",
  matching: "Comparing embeddings",
  confirming: "Comparing pixels",
};

const gridRequest = latestOnly();
const grid = { rows: [], total: 0, tiles: new Map(), signal: null, loading: null };

function showMessage(title, ...parts) {
  byId("message").hidden = !title;
  fill(byId("message"), element("h2", {}, title), parts);
}

function showFailure(error) {
  byId("results").ariaBusy = false;
  byId("count").textContent = "";
  const retry = element("button", { onclick: () => location.reload() }, "Try again");
  showMessage("This cannot be shown", element("p", { class: "wrong" }, error.message), retry);
}

function clearGrid() {
  Object.assign(grid, { rows: [], total: 0, signal: gridRequest(), loading: null });
  drawTiles();
}

// Loads the first `count` rows anew. With `isQuiet`, the rows on show stay as they are until then.
async function loadGrid(count, isQuiet = false) {
  const signal = (grid.signal = gridRequest());
  byId("results").ariaBusy = !isQuiet;
  const slow = setTimeout(() => signal.aborted || isQuiet || showWaiting(), 1000);
  const limit = Math.min(Math.max(count, PAGE_ROWS), MAX_PAGE_ROWS);
  const loading = (grid.loading = askForRows(limit, signal, isQuiet, slow));
  try {
    const answer = await loading;
    Object.assign(grid, { rows: answer.rows, total: answer.total });
    byId("results").ariaBusy = false;
    drawTiles();
    describeGrid(answer);
  } catch (error) {
    if (signal.aborted || isQuiet) return;
    clearGrid();
    showFailure(error);
  } finally {
    clearTimeout(slow);
    if (grid.loading === loading) grid.loading = null;
    watchTheEnd();
  }
}

async function askForRows(limit, signal, isQuiet, slow) {
  for (;;) {
    const answer = await ask("rows", viewWith({ limit }), signal);
    if (!answer.pending) return answer;
    clearTimeout(slow);
    if (!isQuiet) showWaiting(answer.pending);
    await new Promise((resolve) => setTimeout(resolve, PENDING_MS));
  }
}

function showWaiting(progress) {
  Object.assign(grid, { rows: [], total: 0 });
  drawTiles();
  byId("count").textContent = "";
  const bar = element(
    "progress",
    progress?.total ? { value: progress.done, max: progress.total } : {},
  );
  const isSearch = currentView().has("text") || currentView().has("like");
  const why = progress
    ? PENDING_STAGES[progress.stage]
    : isSearch && "The first search takes longer than the rest.";
  showMessage(
    progress ? "Looking for duplicates" : "Loading",
    element("p", { class: "dim" }, why),
    bar,
  );
}

async function loadMoreRows() {
  if (grid.loading || grid.rows.length >= grid.total) return grid.loading?.catch(() => {});
  const { signal } = grid;
  const loading = (grid.loading = ask(
    "rows",
    viewWith({ offset: grid.rows.length, limit: PAGE_ROWS }),
    signal,
  ));
  try {
    const answer = await loading;
    if (answer.pending) return;
    // While a job runs, new rows may push some that are on show into the next page.
    const known = new Set(grid.rows.map((row) => row.id));
    const added = answer.rows.filter((row) => !known.has(row.id));
    Object.assign(grid, { rows: grid.rows.concat(added), total: answer.total });
    drawTiles();
    if (added.length) watchTheEnd();
  } catch (error) {
    if (!signal.aborted) showAlert(error.message);
  } finally {
    if (grid.loading === loading) grid.loading = null;
  }
}

const endOfGrid = new IntersectionObserver(
  (entries) => entries.at(-1).isIntersecting && loadMoreRows(),
  {
    root: document.querySelector("main"),
    rootMargin: "800px",
  },
);

// Observing anew reports the end again if it is still in sight.
function watchTheEnd() {
  endOfGrid.disconnect();
  endOfGrid.observe(byId("more"));
}

function describeGrid(answer) {
  const view = currentView();
  let count = counted(answer.total, "photo");
  if ("groups" in answer) count += ` in ${counted(answer.groups, "group")}`;
  else if (view.has("like") || view.has("text")) count = `The ${grouped(answer.total)} nearest`;
  byId("count").textContent = count;
  byId("count").title = answer.note ?? "";
  const isFiltered = Object.keys(withoutFilters()).some((key) => key !== "photo");
  const dim = (text) => element("p", { class: "dim" }, text);
  if (answer.total) showMessage("");
  else if (!overview.rows && overview.is_loading)
    showMessage("No rows yet", dim("They appear here as they are computed."));
  else if (!overview.rows) showMessage("These results have no rows");
  else if (!isFiltered)
    showMessage("No duplicates", dim("No photo is a resized or recompressed copy of another."));
  else
    showMessage(
      "No photo matches",
      element("p"),
      viewLink({ class: "button" }, withoutFilters(), "Clear the filters"),
    );
}

// Tiles that stay are not made again, so they keep their images and the keyboard's focus.
function drawTiles() {
  const [old, wanted] = [grid.tiles, new Map()];
  grid.rows.forEach((row, at) => {
    if ("group" in row && row.group !== grid.rows[at - 1]?.group) {
      const key = `group ${row.group}`;
      wanted.set(
        key,
        old.get(key) ?? element("h2", { class: "group-title" }, `Group ${row.group + 1}`),
      );
    }
    const key = [row.id, row.label, row.similarity, row.truth].join("\n");
    wanted.set(key, old.get(key) ?? makeTile(row));
  });
  for (const [key, tile] of old) {
    if (wanted.has(key)) continue;
    if (tile.firstElementChild) forgetFrame(tile.firstElementChild);
    tile.remove();
  }
  let following = byId("grid").firstElementChild;
  for (const tile of wanted.values()) {
    if (tile === following) following = following.nextElementSibling;
    else byId("grid").insertBefore(tile, following);
  }
  grid.tiles = wanted;
}

function makeTile(row) {
  const frame = element("div", { class: "frame" });
  loadWhenNear(frame, async () => {
    const layers = await imageLayers(row, {});
    const hasBoxes = row.boxes.length && layers[0].tagName === "IMG";
    fill(frame, layers, hasBoxes ? overImage(row, row.boxes.map(boxShape)) : null);
  });
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go({ photo: row.id }, { state: { isOverGrid: true } });
  };
  const href = `?${new URLSearchParams({ token: TOKEN, photo: row.id })}`;
  return element(
    "a",
    { class: "tile", href, title: row.path, "data-id": row.id, onclick },
    frame,
    captionOf(row),
  );
}

function captionOf(row) {
  const values = Object.entries(row.values).map(([name, value]) => `${name} ${value}`);
  const label = row.label && row.label + (row.more_labels ? ` +${row.more_labels}` : "");
  const headline = row.error
    ? "Error"
    : (label ?? (overview.has_labels ? "No label" : values.join(", ")));
  const isWrong = row.truth !== null && !row.error && row.truth !== row.label && !row.more_labels;
  const score = "similarity" in row ? `≈ ${row.similarity.toFixed(2)}` : scoreText(row.score);
  // Copies often have one name, and differ by their folders.
  const folder = row.path.split(/\/|::/).at(-2);
  const name = "group" in row || !headline ? folder : shortName(row);
  return element(
    "div",
    { class: "caption" },
    element(
      "span",
      { class: row.error ? "label wrong" : "label" },
      "group" in row || !headline ? shortName(row) : headline,
    ),
    element("span", { class: "score" }, score),
    element("span", { class: isWrong ? "name wrong" : "name" }, isWrong ? `is ${row.truth}` : name),
  );
}

byId("grid").addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
  if (!step || event.altKey) return;
  event.preventDefault();
  const tiles = [...byId("grid").querySelectorAll(".tile")];
  const at = tiles.indexOf(event.target);
  const onward = step > 0 ? tiles.slice(at + 1) : tiles.slice(0, at).reverse();
  if (["ArrowLeft", "ArrowRight"].includes(event.key)) return onward[0]?.focus();
  // The nearest tile of the next line, which may be shorter than this one.
  const { offsetTop, offsetLeft } = event.target;
  const nextTop = onward.find((tile) => tile.offsetTop !== offsetTop)?.offsetTop;
  const line = onward.filter((tile) => tile.offsetTop === nextTop);
  line
    .sort((a, b) => Math.abs(a.offsetLeft - offsetLeft) - Math.abs(b.offsetLeft - offsetLeft))[0]
    ?.focus();
});
