// The filters beside the grid, and the chips above it that show which are on.
"use strict";

const TYPING_MS = 250;
const STATUS_NAMES = { ok: "Succeeded", error: "Failed", unlabelled: "Without a label" };
const COLUMN_WORDS = { from: "≥", to: "≤", is: "is", has: "contains" };

const facetRequest = latestOnly();
let describedColumns = "";

async function loadFilters() {
  const signal = facetRequest();
  drawColumnFilters();
  showTypedValues();
  const query = viewWith({ label_search: byId("label-search").value.trim() });
  // The grid reports what is wrong with the view.
  const facets = await ask("facets", query, signal).catch(() => null);
  if (!facets) return;
  drawLabels(facets);
  drawHistogram(facets);
  drawFolders(facets);
  drawStatuses(facets.statuses);
}

const andMore = (count) =>
  count > 0 && element("p", { class: "dim" }, `and ${grouped(count)} more`);

function drawLabels({ labels, more_labels, chosen_labels }) {
  byId("label-filter").hidden = !overview.has_labels;
  const chosen = currentView().getAll("label");
  const listed = new Map(labels);
  const all = [...chosen_labels.filter(([name]) => !listed.has(name)), ...labels];
  const most = Math.max(...all.map(([, count]) => count));
  const lines = all.map(([name, count]) => {
    const onchange = (event) => {
      const others = currentView()
        .getAll("label")
        .filter((one) => one !== name);
      go({ label: event.target.checked ? [...others, name] : others });
    };
    const box = element("input", {
      type: "checkbox",
      checked: chosen.includes(name),
      "data-id": name,
      onchange,
    });
    return barLine("label", {}, name, grouped(count), count / most, box);
  });
  fill(
    byId("labels"),
    lines,
    andMore(more_labels),
    !labels.length && element("p", { class: "dim" }, "No label matches."),
  );
  const button = byId("choose-all");
  button.hidden = !byId("label-search").value.trim() || labels.length < 2;
  button.textContent = `Choose these ${labels.length}`;
  button.onclick = () => go({ label: [...new Set([...chosen, ...listed.keys()])] });
}

function drawHistogram({ scores: counts, score_range }) {
  byId("score-filter").hidden = !counts;
  if (!counts) return;
  const [low, high] = score_range;
  const [lowest, highest] = byId("score-filter").querySelectorAll("input");
  [lowest.placeholder, highest.placeholder] = [rounded(low), rounded(high)];
  const view = currentView();
  const edge = (at) => Number((low + ((high - low) * at) / counts.length).toPrecision(4));
  const bars = counts.map((count, at) => {
    const [min, max] = [edge(at), edge(at + 1)];
    const isOutside =
      max <= Number(view.get("min") ?? -Infinity) || min >= Number(view.get("max") ?? Infinity);
    return element("div", {
      class: isOutside && "outside",
      title: `${min} to ${max}: ${counted(count, "photo")}`,
      "--share": `${count && Math.max(4, (100 * count) / Math.max(...counts))}%`,
      onclick: () => go({ min: at ? min : null, max: at + 1 < counts.length ? max : null }),
    });
  });
  fill(byId("histogram"), bars);
}

function drawFolders({ top_folder, folders, more_folders }) {
  const current = currentView().get("folder");
  const most = Math.max(...folders.map(([, count]) => count));
  const line = (name, figure, share, folder) =>
    barLine(
      "button",
      { "data-id": folder ?? "/", onclick: () => go({ folder }) },
      name,
      figure,
      share,
    );
  const parent = current?.replace(/(?:(?!::)[^/])*(\/+|::)$/, "");
  fill(
    byId("folders"),
    current &&
      line(`← ${lastPart(current)}`, "", 0, parent.length > top_folder.length ? parent : null),
    folders.map(([folder, count]) => line(lastPart(folder), grouped(count), count / most, folder)),
    andMore(more_folders),
  );
}

function drawStatuses(counts) {
  const current = currentView().get("status");
  const total = counts.ok + counts.error;
  const line = (status, name, count) => {
    const own = { type: "radio", name: "status", checked: current === status, "data-id": name };
    const button = element("input", { ...own, onchange: () => go({ status }) });
    return barLine("label", {}, name, grouped(count), 0, button);
  };
  const shown = Object.entries(STATUS_NAMES).filter(
    ([status]) =>
      status !== "unlabelled" || (overview.has_labels && (counts[status] || current === status)),
  );
  fill(
    byId("statuses"),
    line(null, "All", total),
    shown.map(([status, name]) => line(status, name, counts[status])),
  );
}

function drawColumnFilters() {
  const described = JSON.stringify(overview.columns);
  if (described === describedColumns || byId("column-filters").contains(document.activeElement))
    return;
  describedColumns = described;
  const sections = overview.columns.map((column) =>
    element("section", {}, element("h2", {}, column.name), columnControl(column)),
  );
  fill(byId("column-filters"), sections);
}

function columnControl({ name, low, high, choices }) {
  const control = (tag, test, attributes, ...children) =>
    element(
      tag,
      { "data-key": `${test}.${name}`, "aria-label": `${name} ${test}`, ...attributes },
      children,
    );
  if (low !== undefined) {
    const bound = (test, value) =>
      control("input", test, {
        type: "number",
        step: "any",
        placeholder: Number(value.toPrecision(6)),
      });
    return element("div", { class: "range" }, bound("from", low), "to", bound("to", high));
  }
  if (!choices) return control("input", "has", { type: "search", placeholder: "Contains" });
  const options = choices.filter(Boolean).map((value) => element("option", { value }, value));
  return control("select", "is", {}, element("option", { value: "" }, "Any"), options);
}

// The controls with a data-key each hold one value of the view.
let isTyping = false;

function showTypedValues() {
  for (const control of byId("filters").querySelectorAll("[data-key]")) {
    const value = currentView().get(control.dataset.key) ?? "";
    if (!isTyping && control.value !== value) control.value = value;
  }
}

const applyTypedValues = debounced(() => {
  const controls = [...byId("filters").querySelectorAll("[data-key]")];
  go(Object.fromEntries(controls.map((control) => [control.dataset.key, control.value])));
  isTyping = false;
}, TYPING_MS);

byId("filters").addEventListener("input", ({ target }) => {
  if (!target.dataset.key) return;
  isTyping = true;
  applyTypedValues();
});
byId("label-search").addEventListener("input", debounced(loadFilters, 100));

function chipText(key, value) {
  const [, test, column] = key.match(/^(from|to|is|has)\.(.*)$/s) ?? [];
  if (test) return `${column} ${COLUMN_WORDS[test]} ${value}`;
  return new Map([
    ["label", value],
    ["min", `score ≥ ${value}`],
    ["max", `score ≤ ${value}`],
    ["folder", `in ${lastPart(value)}`],
    ["path", `path contains ${value}`],
    ["status", STATUS_NAMES[value]],
    ["truth", `is ${value}`],
    ["predicted", `taken for ${value}`],
    ["mistakes", "mistakes"],
    ["like", "like one photo"],
    ["text", `“${value}”`],
  ]).get(key);
}

function drawChips() {
  const view = currentView();
  const labels = view.getAll("label");
  const chip = (text, changes) =>
    element(
      "button",
      {
        class: "chip",
        "data-id": text,
        "aria-label": `Remove the filter: ${text}`,
        onclick: () => go(changes),
      },
      element("span", {}, text),
      "×",
    );
  const isMany = labels.length > 4;
  const chips = [...view]
    .filter(([key, value]) => chipText(key, value) && !(isMany && key === "label"))
    .map(([key, value]) =>
      chip(chipText(key, value), { [key]: view.getAll(key).filter((one) => one !== value) }),
    );
  if (isMany) chips.unshift(chip(counted(labels.length, "label"), { label: null }));
  const clear =
    chips.length > 1 &&
    element("button", { "data-id": "clear", onclick: () => go(withoutFilters()) }, "Clear all");
  fill(byId("chips"), chips, clear);
}
