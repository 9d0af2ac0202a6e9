// Making elements and formatting values. Users' text goes only into text nodes and attributes.
"use strict";

const byId = (id) => document.getElementById(id);

// An attribute that begins with "on" is a listener, and one that begins with "--" a CSS variable.
function element(tag, attributes = {}, ...children) {
  const made = ["svg", "g", "rect", "text"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || value === false) continue;
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) made.style.setProperty(name, value);
    else made.setAttribute(name, value);
  }
  made.append(...present(children));
  return made;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// Replaces an element's children. The keyboard's focus stays with the child of the same data-id.
function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.id;
  parent.replaceChildren(...present(children));
  if (!focused) return;
  const controls = [...parent.querySelectorAll("[data-id]")];
  (controls.find((one) => one.dataset.id === focused) ?? controls[0])?.focus({
    preventScroll: true,
  });
}

const grouped = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const rounded = (value) => String(Number(value.toPrecision(3)));

function scoreText(score) {
  if (score === null || score === undefined) return "";
  // SigLIP's scores are often this small.
  if (score !== 0 && Math.abs(score) < 0.00005) return score.toExponential(0);
  if (score !== 0 && Math.abs(score) < 0.005) return score.toPrecision(1);
  return Math.abs(score) < 100 ? score.toFixed(2) : rounded(score);
}

function clockTime(seconds) {
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  const rest = String(Number((seconds % 60).toFixed(2))).replace(/^\d(?!\d)/, "0$&");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

const lastPart = (path) => path.split(/\/|::/).filter(Boolean).at(-1) ?? path;

function shortName(row) {
  const name = /\.parquet::\d+$/i.test(row.path) ? row.path.split("/").at(-1) : lastPart(row.path);
  return row.time_s === null ? name : `${clockTime(row.time_s)} ${name}`;
}

// A line with a name, a figure, and a bar behind them.
function barLine(tag, attributes, name, figure, share, ...before) {
  const width = `${100 * Math.max(0, Math.min(1, share || 0))}%`;
  const own = { class: "choice", title: name, "--share": width, ...attributes };
  return element(tag, own, before, element("span", {}, name), element("small", {}, figure));
}

function debounced(action, waitMs) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, waitMs);
  };
}
