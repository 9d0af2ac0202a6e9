// Filters and sorts a report's grid.

const form = document.getElementById("filter");
const grid = document.getElementById("grid");
const tiles = [...(grid?.children ?? [])];

function applyFilter() {
  const words = form.elements.words.value.trim().toLowerCase();
  const label = form.elements.label?.value;
  const direction = Number(form.elements.order?.value ?? 0);
  for (const tile of tiles) {
    const labels = JSON.parse(tile.dataset.labels);
    const text = [tile.title, tile.textContent, ...labels].join("\n").toLowerCase();
    tile.hidden = !text.includes(words) || (Boolean(label) && !labels.includes(label));
  }
  grid.append(...[...tiles].sort((a, b) => direction * (a.dataset.score - b.dataset.score)));
  const shown = tiles.filter((tile) => !tile.hidden).length;
  form.elements.count.value = shown ? `${shown} of ${tiles.length}` : "No photo matches.";
}

if (form) {
  form.hidden = false;
  form.addEventListener("input", applyFilter);
  form.addEventListener("submit", (event) => event.preventDefault());
  for (const button of document.querySelectorAll(".label-bars button")) {
    button.addEventListener("click", () => {
      form.elements.label.value = button.value;
      applyFilter();
      document.getElementById("photos").scrollIntoView();
    });
  }
}
