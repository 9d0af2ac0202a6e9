// Loading images. A browser has six connections to a server, so two are left free for queries.
"use strict";

const IMAGES_AT_ONCE = 4;
const waitingFrames = new Set();
const imageLoaders = new WeakMap();
let loadingImages = 0;

const nearTheScreen = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries)
      waitingFrames[isIntersecting ? "add" : "delete"](target);
    loadWaitingFrames();
  },
  { root: document.querySelector("main"), rootMargin: "400px" },
);

function loadWhenNear(frame, load) {
  imageLoaders.set(frame, load);
  nearTheScreen.observe(frame);
}

function forgetFrame(frame) {
  nearTheScreen.unobserve(frame);
  waitingFrames.delete(frame);
}

function loadWaitingFrames() {
  for (const frame of waitingFrames) {
    if (loadingImages >= IMAGES_AT_ONCE) return;
    forgetFrame(frame);
    loadingImages += 1;
    imageLoaders
      .get(frame)()
      .finally(() => {
        loadingImages -= 1;
        loadWaitingFrames();
      });
  }
}

async function fetchImage(row, query, signal) {
  const blob = await (await request(`image/${row.id}`, query, signal)).blob();
  const isOutput = "output" in query;
  const image = element("img", {
    class: isOutput && "output",
    alt: isOutput ? "" : shortName(row),
  });
  image.src = URL.createObjectURL(blob);
  await new Promise((resolve) => (image.onload = image.onerror = resolve));
  URL.revokeObjectURL(image.src);
  return image;
}

// Returns the photo and the model's picture or mask, or else a placeholder that says why not.
async function imageLayers(row, query, signal) {
  const output =
    row.has_output && fetchImage(row, { ...query, output: "" }, signal).catch(() => null);
  try {
    return present([await fetchImage(row, query, signal), await output]);
  } catch (error) {
    const why =
      error.message === "no such file" ? "This photo has been moved or deleted" : error.message;
    const text = error.message === STOPPED ? "Not loaded" : why[0].toUpperCase() + why.slice(1);
    return [element("span", { class: "placeholder" }, text)];
  }
}

function boxShape([left, top, right, bottom]) {
  return element("rect", { x: left, y: top, width: right - left, height: bottom - top });
}

const overImage = (row, shapes) =>
  element("svg", { viewBox: `0 0 ${row.width} ${row.height}`, "aria-hidden": "true" }, shapes);
