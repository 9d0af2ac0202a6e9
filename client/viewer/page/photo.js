// One photo, large, with all that the model said of it.
"use strict";

const BOX_COLOURS = [
  "#ffd60a",
  "#4cc9f0",
  "#ff6b9d",
  "#7ae582",
  "#ff9f43",
  "#c8a2ff",
  "#2ee6d6",
  "#ff6257",
];

const photoRequest = latestOnly();
let shownPhoto = null;

async function showPhoto() {
  const id = currentView().get("photo");
  if (id === shownPhoto) return;
  const [signal, last] = [photoRequest(), shownPhoto];
  shownPhoto = id;
  if (id === null) {
    byId("photo").close();
    return byId("grid")
      .querySelector(`[data-id="${Number(last)}"]`)
      ?.focus();
  }
  if (!byId("photo").open) {
    fill(byId("details"));
    fill(byId("canvas"), element("span", { class: "placeholder" }, "Loading…"));
    byId("photo").showModal();
  }
  try {
    const row = await ask("row", { id }, signal);
    drawDetails(row);
    const waiting = setTimeout(
      () =>
        signal.aborted ||
        fill(byId("canvas"), element("span", { class: "placeholder" }, "Loading…")),
      200,
    );
    const layers = await imageLayers(row, { large: "" }, signal);
    clearTimeout(waiting);
    if (!signal.aborted) fill(byId("canvas"), layers, layers[0].tagName === "IMG" && boxLayer(row));
  } catch (error) {
    if (signal.aborted) return;
    fill(byId("details"));
    fill(byId("canvas"), element("span", { class: "placeholder" }, error.message));
  }
}

function closePhoto() {
  if (history.state?.isOverGrid) history.back();
  else go({ photo: null }, { replace: true });
}

const placeInGrid = () => grid.rows.findIndex((row) => String(row.id) === shownPhoto);

async function movePhoto(step) {
  if (placeInGrid() + step >= grid.rows.length) await loadMoreRows();
  const next = shownPhoto !== null && grid.rows[placeInGrid() + step];
  if (next) go({ photo: next.id }, { replace: true, state: history.state });
}

const colourOf = (found) => BOX_COLOURS[found.class_index % BOX_COLOURS.length];

function boxLayer(row) {
  if (!row.detections?.length || !row.width) return null;
  const { clientWidth, clientHeight } = byId("canvas");
  const size = 14 * Math.max(row.width / clientWidth, row.height / clientHeight);
  const shapes = row.detections.map((found) => {
    const [x, y] = [found.box[0] + size / 4, Math.max(found.box[1] - size / 3, size)];
    const text =
      `${found.label} ${scoreText(found.score)}` + (found.top ? ` · ${found.top[0].label}` : "");
    return element(
      "g",
      { "--colour": colourOf(found) },
      boxShape(found.box),
      element("text", { x, y, "font-size": size }, text),
    );
  });
  // The best box is drawn last, so that its label is on top.
  return overImage(row, shapes.reverse());
}

function rankLine(rank, attributes = {}, colour = rank.colour && `rgb(${rank.colour})`) {
  const swatch = colour && element("i", { class: "swatch", "--colour": colour });
  const figure = overview.kind === "segment" ? percent(rank.score) : scoreText(rank.score);
  return barLine("div", attributes, rank.label, figure, rank.score, swatch);
}

function detectionLines(found, at) {
  const mark = (isOn) => () =>
    [...byId("canvas").querySelectorAll("g")].at(-1 - at)?.classList.toggle("marked", isOn);
  const own = rankLine(
    found,
    { onmouseenter: mark(true), onmouseleave: mark(false) },
    colourOf(found),
  );
  return [
    own,
    (found.top ?? []).slice(0, 3).map((rank) => rankLine(rank, { class: "choice inner" })),
  ];
}

function drawDetails(row) {
  const at = placeInGrid();
  const section = (title, ...parts) => [element("h3", {}, title), parts];
  const text = (words, attributes = {}) => element("p", attributes, words);
  const ranks = row.top.length || !row.label || row.detections ? row.top : [row];
  const hasLayer = row.has_output || row.detections?.length > 0;
  const toggle = element("input", {
    type: "checkbox",
    "data-id": "layer",
    checked: !byId("canvas").classList.contains("bare"),
    onchange: (event) => byId("canvas").classList.toggle("bare", !event.target.checked),
  });
  const similar = { ...withoutFilters(), tab: null, like: row.id };
  fill(
    byId("details"),
    element("h2", {}, shortName(row)),
    at >= 0 && text(`${grouped(at + 1)} of ${grouped(grid.total)}`, { class: "dim" }),
    row.error && section("Error", text(row.error, { class: "wrong" })),
    row.truth !== null && section("True class", text(row.truth)),
    ranks.length > 0 &&
      section(
        overview.kind === "segment" ? "Share of the pixels" : "Labels",
        ranks.map((rank) => rankLine(rank)),
      ),
    row.detections &&
      section(
        "Boxes",
        row.detections.length ? row.detections.map(detectionLines) : text("Nothing was found."),
      ),
    Object.entries(row.values).map(([name, value]) => section(name, text(value))),
    row.frame !== null &&
      section("Frame", text(`Number ${grouped(row.frame)}, at ${clockTime(row.time_s)}`)),
    section("Path", text(row.full_path || row.path, { id: "path" })),
    element(
      "div",
      { class: "actions" },
      overview.has_embeddings &&
        !row.error &&
        viewLink({ class: "button", "data-id": "like" }, similar, "More like this"),
      row.full_path &&
        element(
          "button",
          { "data-id": "copy", onclick: () => navigator.clipboard.writeText(row.full_path) },
          "Copy the path",
        ),
      hasLayer &&
        element(
          "label",
          {},
          toggle,
          ` Show the ${{ segment: "mask", image: "output" }[overview.kind] ?? "boxes"}`,
        ),
    ),
  );
  byId("previous").hidden = at <= 0;
  byId("next").hidden = at + 1 >= grid.total;
}

byId("previous").addEventListener("click", () => movePhoto(-1));
byId("next").addEventListener("click", () => movePhoto(1));
byId("close").addEventListener("click", closePhoto);
// The browser closes the dialog on Escape, and the URL must follow.
byId("photo").addEventListener(
  "close",
  () => currentView().has("photo") && !byId("photo").open && closePhoto(),
);
document.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step && byId("photo").open && !event.altKey) movePhoto(step);
});
