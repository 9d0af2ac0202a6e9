"""The viewer and `duplicates` on a million rows, and `train --head-only` against a run.

PHOTOS, in the environment, names a folder of about 200 JPEGs. Prints a Markdown table, and exits
with 1 if a target is missed. It needs Chromium and 3 GB of disk. Run nothing else meanwhile.
"""

import json
import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shoal import client
from shoal.client.analysis.duplicates import default_threshold
from shoal.client.outputs.arrow_tables import GROUP_ROWS, GROUP_WIDE_ROWS
from tests.support.browser import chromium, viewing
from tests.support.processes import SHOAL

from . import photo_sets
from .measuring import interleaved, ratio, run, run_parts

ROUNDS = 3
MILLION = 1_000_000
EMBEDDER = "facebook/dinov2-small"
COPIED_SHARE = 0.05
FOLDER_FILES = 200
SAMPLE_ROWS = 10_000
SCREEN = {"width": 1366, "height": 768}
# Whether the grid is settled, and every tile on the screen has its thumbnail.
IS_SHOWN = """() => {
    const onScreen = (tile) => tile.getBoundingClientRect().top < innerHeight;
    const settled = document.querySelectorAll("#results[aria-busy=false] .tile");
    const tiles = [...settled].filter(onScreen);
    return tiles.length > 0 && tiles.every((tile) => tile.querySelector("img")?.naturalWidth);
}"""
# The milliseconds until the page shows the rows of a changed view, and until it has their counts.
TIME_A_CHANGE = """async (changes) => {
    const [results, began] = [document.getElementById("results"), performance.now()];
    const changed = (node, options) =>
        new Promise((resolve) => new MutationObserver(resolve).observe(node, options));
    const counts = changed(document.getElementById("statuses"), { childList: true });
    go({ ...withoutFilters(), sort: null, ...changes });
    while (results.ariaBusy === "true") await changed(results, { attributes: true });
    if (!document.querySelector(".tile")) throw new Error(results.textContent);
    const rows = performance.now() - began;
    await counts;
    return [rows, performance.now() - began];
}"""

scratch = tempfile.TemporaryDirectory(prefix="shoal-benchmark-")
FOLDER = Path(scratch.name)


@cache
def photos():
    (FOLDER / "photos").mkdir()
    originals = photo_sets.originals(photo_sets.from_environment())
    return [Path(shutil.copy(path, FOLDER / "photos")) for path in originals]


def real_rows(model):
    client.run(model, photos(), path := FOLDER / "real.parquet")
    return pq.read_table(path)


def repeated(table, sources):
    """Give each row its source photo's result, and a path to that photo."""
    paths = []
    for at, source in enumerate(sources):
        # Hard links give a million files that all open, and take no room.
        folder, photo = f"{FOLDER}/all/{at // FOLDER_FILES:05}", photos()[source]
        if not at % FOLDER_FILES:
            os.makedirs(folder, exist_ok=True)
        paths.append(f"{folder}/{at % FOLDER_FILES}-{photo.name}")
        with suppress(FileExistsError):
            os.link(photo, paths[-1])
    table = replaced(table.take(sources), "path", paths)
    return replaced(table, "index", np.arange(len(sources)))


def replaced(table, name, values):
    return table.set_column(table.schema.get_field_index(name), name, [values])


@cache
def labels_file():
    table = repeated(real_rows("resnet50"), np.arange(MILLION) % len(photos()))
    scores = table["score"].to_numpy() * np.random.default_rng(0).uniform(0.5, 1, MILLION)
    pq.write_table(replaced(table, "score", scores), path := FOLDER / "labels.parquet", GROUP_ROWS)
    return path


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@cache
def vectors_file(count):
    """Each vector mixes two real ones with as much noise. Some are copies, near the threshold."""
    real, random = real_rows(EMBEDDER), np.random.default_rng(count)
    known = unit(np.array(real["embedding"].to_pylist(), np.float32))
    sources = np.arange(count) % len(known)
    vectors = unit(random.standard_normal((count, known.shape[1]), np.float32))
    vectors = unit(vectors + 0.8 * known[sources] + 0.6 * known[random.permutation(sources)])
    copies, originals = random.choice(count, (2, int(COPIED_SHARE * count)), replace=False)
    cosines = random.uniform(default_threshold(EMBEDDER), 1, (len(copies), 1))
    noise = unit(random.standard_normal((len(copies), known.shape[1])))
    vectors[copies] = unit(cosines * vectors[originals] + np.sqrt(1 - cosines**2) * noise)
    sources[copies] = sources[originals]
    table = repeated(replaced(real, "embedding", pa.nulls(len(real))), sources)
    offsets = np.arange(count + 1, dtype=np.int32) * known.shape[1]
    table = replaced(table, "embedding", pa.ListArray.from_arrays(offsets, vectors.ravel()))
    path = FOLDER / f"vectors-{count}.parquet"
    pq.write_table(table, path, GROUP_WIDE_ROWS, use_dictionary=["status"])  # as Shoal does
    return path, vectors


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def viewer(report):
    path, starts, peaks, changes = labels_file(), [], [], {}
    common = pq.read_table(path, columns=["label"])["label"][:3].to_pylist()
    filters = {
        "one label": {"label": common[0]},
        "three labels, least confident first": {"label": common, "sort": "score"},
        "a score range": {"min": 0.5, "max": 0.7},
        "all rows, most confident first": {"sort": "-score"},
        "a folder": {"folder": f"{FOLDER}/all/02500/"},
        "a part of the path": {"path": "Terrier"},
    }
    with chromium() as browser:
        for number in range(ROUNDS):
            page, cache_folder = browser.new_page(viewport=SCREEN), FOLDER / f"cache-{number}"
            began = time.perf_counter()
            with viewing(path, env={"SHOAL_CACHE": str(cache_folder)}) as (url, process):
                page.goto(url)
                page.wait_for_function(IS_SHOWN, polling=20)
                starts.append(time.perf_counter() - began)
                page.wait_for_selector("#progress", state="hidden")
                for name, change in filters.items():
                    page.wait_for_timeout(1000)  # for the thumbnails, as a person would
                    changes.setdefault(name, []).append(page.evaluate(TIME_A_CHANGE, change))
                peaks.append(peak_megabytes(process))
            page.close()
    what = "`view`: from the command to a screen of thumbnails"
    report(what, f"{median(starts):.1f} s", "3 s", median(starts) <= 3)
    for name, times_ms in changes.items():
        rows_s, counts_s = np.median(times_ms, axis=0) / 1000
        measured = f"{rows_s:.2f} s; the counts after {counts_s:.2f} s"
        report(f"A change of filter: {name}", measured, "0.3 s", rows_s <= 0.3)
    report("Its peak memory", f"{max(peaks):.0f} MB", "500 MB", max(peaks) <= 500)


def similar(report):
    path, _ = vectors_file(MILLION)
    with chromium() as browser, viewing(path) as (url, process):
        (page := browser.new_page(viewport=SCREEN)).goto(url)
        page.wait_for_function(IS_SHOWN)
        page.wait_for_selector("#progress", state="hidden")
        times_s = []
        for row in range(0, MILLION, MILLION // 8):
            page.wait_for_timeout(1000)
            times_s.append(page.evaluate(TIME_A_CHANGE, {"like": row})[0] / 1000)
        first_s, middle_s = times_s[0], median(times_s[1:])
        report("More like this, 384 wide", f"{middle_s:.2f} s", "0.5 s", middle_s <= 0.5)
        report("The first such query, which loads the vectors", f"{first_s:.1f} s")
        report("The viewer's peak memory then", f"{peak_megabytes(process):,.0f} MB")


def found_share(groups, vectors):
    """Search a sample of rows exactly. Return the share of its pairs that `groups` has, and
    the number of those pairs.
    """
    group_of = -1 - np.arange(len(vectors))
    for number, group in enumerate(groups):
        group_of[group["indexes"]] = number
    sample, found = np.random.default_rng(1).choice(len(vectors), SAMPLE_ROWS, replace=False), []
    for some in np.array_split(sample, SAMPLE_ROWS // 200):
        rows, others = np.nonzero(vectors[some] @ vectors.T >= default_threshold(EMBEDDER))
        found += (group_of[some[rows]] == group_of[others])[some[rows] != others].tolist()
    return np.mean(found), len(found)


def duplicates(report):
    first_s = 0
    for count in (MILLION // 10, MILLION):
        path, vectors = vectors_file(count)
        began = time.perf_counter()
        groups = json.loads(run([SHOAL, "duplicates", path, "--json"]))
        taken_s, what = time.perf_counter() - began, f"`duplicates` on {count:,}"
        if first_s:
            report(
                what, f"{taken_s:.0f} s, {taken_s / first_s:.1f}x", "20x", taken_s < 20 * first_s
            )
        else:
            report(what, f"{(first_s := taken_s):.0f} s", "60 s", taken_s <= 60)
        share, pairs = found_share(groups, vectors)
        report("Of exact search's pairs", f"{share:.1%} of {pairs:,}", "98%", share >= 0.98)


def head_only(report):
    crops = photo_sets.make_crops(photos()[0].parent, FOLDER / "crops")
    for number, path in enumerate(sorted(crops.iterdir())[:1000]):
        (folder := FOLDER / "classes" / str(number // 100)).mkdir(parents=True, exist_ok=True)
        shutil.move(path, folder)
    for model in ("resnet50", "resnet18"):
        common = model, FOLDER / "classes", "--fresh", "-o"
        commands = {
            "run": [SHOAL, "run", *common, FOLDER / "rows.csv"],
            "train": [SHOAL, "train", *common, FOLDER / "model", "--head-only"],
        }
        interleaved(commands, 1)  # converts the models
        times = interleaved(commands, ROUNDS)
        middle, least, most = ratio(times["train"], times["run"])
        measured = f"{middle:.2f}x ({least:.2f} to {most:.2f}) of {median(times['run']):.1f} s"
        report(f"`train --head-only` against `run`, {model}", measured, "1.5x", middle <= 1.5)


if __name__ == "__main__":
    with scratch:
        run_parts(__doc__, [viewer, similar, duplicates, head_only])
