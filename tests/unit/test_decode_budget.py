"""The budget's real locks, and the memory that decoding really takes."""

import io
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from shoal import client
from shoal.client.query import thumbnails
from shoal.vision.images import decode, decode_budget
from shoal.vision.images.decode_budget import UNIT_BYTES, DecodeBudget, budget_environment
from shoal.vision.images.preprocess import fit, load_pixels
from shoal.vision.records import DecodeConfig
from tests.support.pictures import as_png, cat
from tests.support.processes import wait_for
from tests.support.records import prepared_model

UNITS = 16
ALL_BYTES = UNITS * UNIT_BYTES
GB = 1 << 30
PREPROCESS_CONFIG = prepared_model().preprocess_config

HOLD_FOR_EVER = """
import pathlib, sys
from shoal.vision.images.decode_budget import DecodeBudget
with DecodeBudget(pathlib.Path(sys.argv[1]), 16).reserve(1 << 40):
    print(flush=True)
    sys.stdin.read()
"""

MEASURE_PEAK = """
import os, sys
from shoal.vision.images.preprocess import open_image
def status_bytes(key):
    return 1024 * next(int(l.split()[1]) for l in open("/proc/self/status") if l.startswith(key))
with open_image(os.fsencode(sys.argv[1]), 10**9) as image:
    estimate, before = image.peak_bytes(keeps_grey=True), status_bytes("VmRSS")
    image.decode(keeps_grey=True)
print(estimate, status_bytes("VmHWM") - before)
"""


def reserve_briefly(budget, size_bytes):
    with budget.reserve(size_bytes):
        pass


@pytest.mark.parametrize(
    "cores, memory_bytes, budget_bytes",
    [(1, 64 * GB, GB), (16, 64 * GB, 8 * GB), (32, 8 * GB, 2 * GB), (1, 1, UNIT_BYTES)],
)
def test_the_budget_follows_cores_and_memory(tmp_path, cores, memory_bytes, budget_bytes):
    (value,) = budget_environment(tmp_path, cores, memory_bytes).values()
    assert value == f"{budget_bytes // UNIT_BYTES}:{tmp_path}"


def test_what_is_reserved_at_once_never_passes_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(decode_budget, "OWN_ALLOWANCE_BYTES", 0)
    monkeypatch.setattr(decode_budget, "POLL_S", 0.001)
    budgets = [DecodeBudget(tmp_path / "lock", UNITS) for _ in range(3)]
    held, totals, lock = {}, [], threading.Lock()

    def decode(seed):
        size_bytes = Random(seed).choice([1, 1, 3, 7, 20]) * UNIT_BYTES
        with budgets[seed % 3].reserve(size_bytes):
            with lock:
                held[seed] = size_bytes
                totals.append((len(held), sum(held.values())))
            time.sleep(0.003)
            with lock:
                del held[seed]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(decode, range(120)))
    assert all(count == 1 or total <= ALL_BYTES for count, total in totals)
    assert max(totals)[0] > 1


def test_only_large_pictures_wait_for_another_process_and_only_while_it_lives(tmp_path):
    budget = DecodeBudget(tmp_path / "lock", UNITS)
    command = [sys.executable, "-c", HOLD_FOR_EVER, tmp_path / "lock"]
    with (
        ThreadPoolExecutor() as pool,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
    ):
        assert holder.stdout.readline()
        reserve_briefly(budget, 12_000_000 * decode.COLOUR_PIXEL_BYTES)
        assert budget.delays == 0
        large = pool.submit(reserve_briefly, budget, ALL_BYTES // 2)
        wait_for(lambda: budget.delays > 2)
        assert not large.done()
        holder.kill()
        large.result(30)


def test_waiting_for_a_thread_of_the_same_process_does_not_hide_its_hang(tmp_path, monkeypatch):
    budget, pauses = DecodeBudget(tmp_path / "lock", UNITS), []
    pause = budget._pause
    monkeypatch.setattr(budget, "_pause", lambda: pauses.append(pause()))
    with ThreadPoolExecutor() as pool, budget.reserve(ALL_BYTES):
        pool.submit(reserve_briefly, budget, ALL_BYTES)
        wait_for(lambda: len(pauses) > 2)
        assert budget.delays == 0
    assert budget.delays > 0


@pytest.mark.parametrize(
    "mode, options, most_per_pixel",
    [("1", {"transparency": 0}, 3), ("P", {"transparency": 0}, 6), ("RGBA", {}, 9)],
)
def test_a_transparent_picture_takes_no_more_than_it_reserves(
    tmp_path, mode, options, most_per_pixel
):
    Image.new(mode, (4000, 4000)).save(tmp_path / "a.png", compress_level=1, **options)
    output = subprocess.check_output([sys.executable, "-c", MEASURE_PEAK, tmp_path / "a.png"])
    estimate_bytes, peak_bytes = map(int, output.split())
    assert peak_bytes <= min(estimate_bytes, most_per_pixel * 4000**2) + 12 * decode.STRIP_PIXELS


@pytest.mark.parametrize("how", ["center", "border"])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA"])
def test_strips_and_grey_give_the_pixels_of_a_whole_picture_in_rgb(monkeypatch, mode, exact, how):
    monkeypatch.setattr(decode, "STRIP_PIXELS", 10_000)
    picture, preprocess_config = (
        cat().convert(mode),
        replace(PREPROCESS_CONFIG, fit=how, size=(24, 24), resize=(28, 28)),
    )
    if mode.endswith("A"):
        picture.putalpha(cat().getchannel("B"))
    else:
        picture.info["transparency"] = picture.getpixel((9, 9))
    content = as_png(picture)
    rgba = Image.open(io.BytesIO(content)).convert("RGBA")
    whole = Image.new("RGB", rgba.size, "white")
    whole.paste(rgba, mask=rgba)
    pixels = load_pixels(io.BytesIO(content), preprocess_config, DecodeConfig(exact, 10**6))
    assert np.array_equal(pixels, fit(whole, preprocess_config, exact))


def test_large_pictures_become_thumbnails_one_at_a_time(monkeypatch, tmp_path):
    def decode_and_note(image, **options):
        is_locked.append(thumbnails._large_decode.locked())
        return real_decode(image, **options)

    real_decode, is_locked = decode.EncodedImage.decode, []
    monkeypatch.setattr(decode.EncodedImage, "decode", decode_and_note)
    for side in 100, 4500:
        Image.new("1", (side, side)).save(path := tmp_path / f"{side}.png")
        (results := tmp_path / "rows.csv").write_text(f"path,status\n{path},ok\n")
        assert client.report(results, tmp_path / "report.html").photos == 1
    assert is_locked == [False, True]
