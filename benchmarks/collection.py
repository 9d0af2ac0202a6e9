"""Running again over a million files, what hashing costs, and the speed of archives and video.

PHOTOS, in the environment, names a folder of about 200 JPEGs. Prints a Markdown table, and exits
with 1 if a target is missed. It needs 6 GB of disk. Run nothing else meanwhile.
"""

import csv
import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import cache
from itertools import cycle
from pathlib import Path
from statistics import median

import av
import numpy as np
from msgspec.structs import replace
from PIL import Image

from shoal.actors.inference.formats import InputPage, encode_page
from shoal.client.inputs.listing import Listing
from shoal.client.reuse.duplicates import DuplicateFinder
from shoal.client.reuse.earlier import EarlierRows
from shoal.client.reuse.row_file import RowFile, RowFileWriter
from shoal.client.run.manifest import in_parts
from shoal.vision.images.inputs import content_digest
from tests.support.containers import write_data_set, write_tar, write_zip
from tests.support.processes import SHOAL

from . import photo_sets
from .measuring import interleaved, peak_bytes, ratio, run, run_parts

HERE = Path(__file__).parent
ROUNDS = 3
FINISHED, NEW = 1_000_000, 100
VIDEO_S, FRAME_RATE, VIDEO_SIZE = 240, 30, (1920, 1080)
LIST_AND_STAMP = """
import os, sys
for folder, _, names in os.walk(sys.argv[1]):
    for name in sorted(names):
        os.stat(f"{folder}/{name}")
"""

scratch = tempfile.TemporaryDirectory(prefix="shoal-benchmark-")
FOLDER = Path(scratch.name)


@cache
def photos():
    crops = photo_sets.make_crops(photo_sets.from_environment(), FOLDER / "crops")
    run(computing(crops, "--limit", 1))  # converts the model
    return crops


def computing(inputs, *options, output="rows.csv"):
    return [SHOAL, "run", "resnet50", inputs, "-o", FOLDER / output, "--fresh", *options]


def members_of(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def in_words(slow, fast, style=".2f", unit="x"):
    middle, low, high = ratio(slow, fast)
    return middle, f"{middle:{style}}{unit} ({low:{style}} to {high:{style}})"


def measured(command):
    """Return a command's JSON, its seconds, and the peak memory of its largest process."""
    began = time.perf_counter()
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # A process inherits its parent's peak, so a small one starts it.
    starter = (
        "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    words = [sys.executable, "-S", "-c", starter, *map(str, command), "--json"]
    *summary, peak_kib = subprocess.run(words, check=True, **quiet).stdout.splitlines()
    return json.loads(b"".join(summary)), time.perf_counter() - began, 1024 * int(peak_kib)


def finish_without_computing(root, output):
    """Leave what a run over `root` would. Computing it takes hours, so real rows are repeated."""
    run(computing(photos(), output=output.name))
    path = Path(f"{output}.shoal/finished.rows")
    with closing(RowFile(path)) as file:
        key = file.settings_key
        real = cycle(EarlierRows([file], key, None).results(range(len(os.listdir(photos())))))
    with closing(RowFileWriter(path, key, is_finished=True)) as writer:
        for part in in_parts(Listing([root], set()).rooted()):
            files = tuple(file for _, file in part)
            digests = (content_digest(Path(os.fsdecode(f.path)).read_bytes()) for f in files)
            results = [replace(next(real), digest=digest) for digest in digests]
            writer.add(encode_page(InputPage(os.getcwdb(), files)), results)
    return path


def running_again(report):
    root, output = FOLDER / "archive", FOLDER / "archive.parquet"
    Image.new("RGB", (8, 8)).save(tiny := io.BytesIO(), "JPEG")
    for number in range(FINISHED):
        album = root / f"{2000 + number // 50_000}/album {number // 500:04}"
        if not number % 500:
            album.mkdir(parents=True)
        (album / f"IMG_{number % 10_000:04}.JPG").write_bytes(tiny.getvalue() + b"%d" % number)
    rows = finish_without_computing(root, output)
    shutil.copy(rows, before := FOLDER / "before.rows")
    (new := root / "2010/new").mkdir()
    for path in sorted(photos().iterdir())[:NEW]:
        shutil.copy(path, new)
    os.sync()
    times, allowed, peaks = [], [], []
    again = [SHOAL, "run", "resnet50", root, "-o", output]
    others = {"list": [sys.executable, "-c", LIST_AND_STAMP, root], "new": computing(new)}
    for _ in range(ROUNDS):
        shutil.copy(before, rows)
        summary, seconds, peak = measured(again)
        assert (summary["resumed"], summary["new"], summary["failed"]) == (FINISHED, NEW, 0)
        (list_s,), (new_s,) = interleaved(others, 1).values()
        times.append(seconds), peaks.append(peak), allowed.append((list_s, new_s))
    own = [seconds - new_s for seconds, (_, new_s) in zip(times, allowed, strict=True)]
    middle, words = in_words(own, [list_s for list_s, _ in allowed])
    report("1,000,000 finished inputs and 100 new, to Parquet", f"{median(times):.1f} s")
    report("Less the 100 alone, against listing and stamping", words, "3x", middle <= 3)
    report("Its largest process", f"{max(peaks) / 1e6:.0f} MB", "500 MB", max(peaks) < 500e6)
    shutil.copy(before, rows)
    report("All its processes together, at their peak", f"{peak_bytes(again) / 1e6:.0f} MB")
    row_bytes = sum(path.stat().st_size for path in rows.parent.iterdir()) / (FINISHED + NEW)
    report("`FILE.shoal/`", f"{row_bytes:.0f} bytes a row", "200", row_bytes < 200)
    shutil.rmtree(root)


def hashing(report):
    """The noise between whole runs is larger than the cost, so the cost is timed alone."""

    def children_s():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    large = photo_sets.make_large(photo_sets.from_environment(), FOLDER / "large")
    for name, folder in {"photos of 0.2 MP": photos(), "photos of 12 MP": large}.items():
        before_s = children_s()
        run(computing(folder))
        run_s, contents = children_s() - before_s, members_of(folder).values()
        files = list(listing := Listing([folder], set()))
        began = time.process_time()
        with closing(DuplicateFinder(listing.reader)) as finder:
            for index, (file, content) in enumerate(zip(files, contents, strict=True)):
                finder.original_of(index, file), content_digest(content)
        share = (time.process_time() - began) / run_s
        report(f"Hashing {name}, of a first run's CPU time", f"{share:.2%}", "2%", share < 0.02)


def containers(report):
    members = members_of(photos())
    inputs = {
        "folder": photos(),
        "zip": write_zip(FOLDER / "a.zip", members),
        "tar": write_tar(FOLDER / "a.tar", members),
        "`.tar.gz`": write_tar(FOLDER / "a.tar.gz", members),
        "Parquet data set": write_data_set(FOLDER / "a.parquet", members, group_rows=100),
    }
    times = interleaved({name: computing(path) for name, path in inputs.items()}, ROUNDS)
    for name in list(inputs)[1:]:
        middle, words = in_words(times["folder"], times[name], ".0%", "")
        report(f"A {name}, against a folder", words, "90%", middle >= 0.9)


def compressed_tar(report):
    costs = []
    for count in (1000, 10_000):
        folder = photo_sets.make_counted(photos(), FOLDER / f"members-{count}", count)
        path = write_tar(FOLDER / f"{count}.tar.gz", members_of(folder))
        began = time.perf_counter()
        costs.append((peak_bytes(computing(path)), time.perf_counter() - began))
    memory, time_ratio = (large / small for small, large in zip(*costs, strict=True))
    report(
        "A `.tar.gz` of 10,000, against 1,000: time", f"{time_ratio:.1f}x", "10x", time_ratio <= 10
    )
    words = f"{memory:.2f}x ({costs[1][0] / 1e6:.0f} MB)"
    report("The memory of all its processes", words, "1.1x", memory <= 1.1)


def write_film(path, keyframe_interval):
    """Pans over a new photo every few seconds, in H.264 with B-frames."""
    (width, height), scene_frames = VIDEO_SIZE, 12 * FRAME_RATE
    scenes = iter(photo_sets.originals(photo_sets.from_environment()))
    options = {"preset": "veryfast", "g": str(keyframe_interval), "b": "8M"}
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, options=options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width, height, "yuv420p"
        for number in range(VIDEO_S * FRAME_RATE):
            if not (step := number % scene_frames):
                size = width + scene_frames, height + scene_frames
                scene = np.asarray(Image.open(next(scenes)).convert("RGB").resize(size))
            view = scene[step // 2 : step // 2 + height, step : step + width]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(view), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def video(report):
    def frames_in(name):
        with (FOLDER / name).open(newline="") as file:
            return [(row["frame"], row["class_index"]) for row in csv.DictReader(file)]

    photos()
    # A camera's, and x264's default.
    for interval in (FRAME_RATE, 250):
        film = write_film(FOLDER / "film.mp4", interval)
        loop = [sys.executable, HERE / "video_loop.py", film, FOLDER / "loop.csv"]
        times = interleaved({"loop": loop, "shoal": computing(film)}, ROUNDS)
        ours, theirs = frames_in("rows.csv"), frames_in("loop.csv")
        assert [frame for frame, _ in ours] == [frame for frame, _ in theirs]
        middle, words = in_words(times["loop"], times["shoal"])
        what = f"1080p, a keyframe every {interval} frames, against PyAV and PyTorch"
        report(what, words, "1.5x", middle >= 1.5)
        report("Frames with the same label", f"{len({*ours} & {*theirs})} of {len(ours)}")


if __name__ == "__main__":
    with scratch:
        run_parts(__doc__, [running_again, hashing, containers, compressed_tar, video])
