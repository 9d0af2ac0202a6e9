// The confusion matrix and each class's figures. Every count is a link to its photos.
"use strict";

const confusionRequest = latestOnly();

async function loadConfusion(isQuiet) {
  const signal = confusionRequest();
  byId("results").ariaBusy = !isQuiet;
  let found;
  try {
    found = await ask("confusion", currentView(), signal);
  } catch (error) {
    if (signal.aborted || isQuiet) return;
    fill(byId("confusion"));
    return showFailure(error);
  }
  byId("results").ariaBusy = false;
  showMessage(found.count ? "" : "No photo here has a true class");
  byId("count").textContent = found.count
    ? `${percent(1 - found.mistakes / found.count)} accurate`
    : "";
  if (!found.count) return fill(byId("confusion"));
  const part =
    found.rows.length < found.classes
      ? ` These ${found.rows.length} of the ${grouped(found.classes)} classes have the most mistakes.`
      : "";
  fill(
    byId("confusion"),
    element(
      "p",
      { class: "dim" },
      found.mistakes
        ? photosLink({}, { mistakes: 1 }, counted(found.mistakes, "mistake"))
        : "No mistakes",
      ` in ${counted(found.count, "photo")}. Each row is a true class, and each column what the model said.${part}`,
    ),
    element("div", { class: "scrolls" }, matrixTable(found)),
    element("h2", {}, "By class"),
    element("div", { class: "scrolls" }, classTable(found.per_class)),
  );
}

function photosLink(attributes, cell, text) {
  const changes = {
    tab: null,
    truth: null,
    predicted: null,
    mistakes: null,
    like: null,
    text: null,
    ...cell,
  };
  return viewLink({ "data-id": JSON.stringify(cell), ...attributes }, changes, text);
}

const nameHeading = (scope, name) =>
  element("th", { scope, title: name }, element("span", {}, name));

function matrixTable({ columns, rows }) {
  const unlisted = rows.map((row) => row.total - row.counts.reduce((sum, count) => sum + count, 0));
  const hasOthers = unlisted.some(Boolean);
  const cell = (row, count, predicted) => {
    const title = `${row.name} taken for ${predicted ?? "other classes; opens all its mistakes"}: ${grouped(count)}`;
    const attributes = {
      title,
      "aria-label": title,
      "--share": `${12 + (48 * count) / row.total}%`,
    };
    const chosen =
      predicted === null ? { truth: row.name, mistakes: 1 } : { truth: row.name, predicted };
    return element(
      "td",
      { class: predicted === row.name && "right" },
      count > 0 && photosLink(attributes, chosen, grouped(count)),
    );
  };
  const lines = rows.map((row, number) =>
    element(
      "tr",
      {},
      nameHeading("row", row.name),
      row.counts.map((count, at) => cell(row, count, columns[at])),
      hasOthers && cell(row, unlisted[number], null),
    ),
  );
  const headings = [...columns, ...(hasOthers ? ["others"] : [])].map((name) =>
    nameHeading("col", name),
  );
  return element(
    "table",
    { id: "matrix", "--cell": columns.length > 14 ? "1.6rem" : "2.8rem" },
    element("thead", {}, element("tr", {}, element("th"), headings)),
    element("tbody", {}, lines),
  );
}

function classTable(classes) {
  const lines = classes.map(({ name, precision, recall, f1, support, mistakes }) => {
    const cells = [
      ...[precision, recall, f1].map(percent),
      photosLink({}, { truth: name }, grouped(support)),
      mistakes ? photosLink({}, { truth: name, mistakes: 1 }, grouped(mistakes)) : "0",
    ];
    return element(
      "tr",
      {},
      nameHeading("row", name),
      cells.map((content) => element("td", {}, content)),
    );
  });
  const headings = ["Class", "Precision", "Recall", "F1", "Photos", "Mistakes"].map((name) =>
    element("th", { scope: "col" }, name),
  );
  return element(
    "table",
    { id: "per-class" },
    element("thead", {}, element("tr", {}, headings)),
    element("tbody", {}, lines),
  );
}
