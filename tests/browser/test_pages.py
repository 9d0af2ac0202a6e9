"""The viewer and the report, in Chromium."""

import csv
import os
import re
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from PIL import Image
from playwright.sync_api import expect

from shoal import client
from tests.support import onnx_models, transformers_models
from tests.support.browser import viewing
from tests.support.clusters import local_cluster
from tests.support.pictures import cat, write_scene, write_swatches
from tests.support.result_files import failed, ranked, write_results

MARKUP = "<img src=x onerror=alert(1)>"
ANIMALS = ["ant", "bee", MARKUP]
COUNT = 300

expect.set_options(timeout=60_000)


@pytest.fixture
def animals(page):
    """Row N is in the folder of class N % 3, and every tenth is labelled as the next class."""
    records = []
    for number, path in enumerate(sorted(write_swatches(Path("all"), COUNT).iterdir())):
        (folder := Path("p", ANIMALS[number % 3])).mkdir(parents=True, exist_ok=True)
        label = ANIMALS[(number + (number % 10 == 9)) % 3]
        ranks = (label, 0.5 + number / 1000), ("cow", 0.1)
        embedding = [1.0, number // 2 * 0.01]
        records.append(ranked(path.rename(folder / path.name), *ranks, embedding=embedding))
    return write_results(Path("r.csv"), [*records, failed("p/ant/broken.png", MARKUP)])


def open_view(page, url):
    page.goto(url)
    expect(page.locator(".tile img").first).to_be_visible()


def view_of(page):
    return {
        key: values for key, values in parse_qs(urlsplit(page.url).query).items() if key != "token"
    }


def expect_first(page, count, name):
    expect(page.locator("#count")).to_have_text(count)
    expect(page.locator(".tile").first).to_have_attribute("title", re.compile(f"/{name}.png$"))


def colour_at(page, locator, x, y):
    """The colour on the screen at these shares of an element's width and height."""
    locator.screenshot(path="shot.png")
    picture = Image.open("shot.png").convert("RGB")
    return picture.getpixel((int(x * picture.width), int(y * picture.height)))


def test_filters_live_in_the_url_and_the_back_button_undoes_them(page, animals):
    with viewing(animals) as (url, _):
        open_view(page, url)
        expect_first(page, "301 photos", "0000")
        page.get_by_label("Find a label").fill("BE")
        expect(page.locator("#labels label")).to_have_text(["bee100"])
        page.locator("#labels").get_by_text("bee").click()
        expect_first(page, "100 photos", "0001")
        page.get_by_label("Order").select_option(label="Most confident first")
        expect_first(page, "100 photos", "0298")
        page.get_by_label("Highest score").fill("0.51")
        expect_first(page, "5 photos", "0010")
        page.locator("#folders").get_by_text("ant").click()
        expect_first(page, "1 photo", "0009")
        assert view_of(page) == {
            "label": ["bee"],
            "sort": ["-score"],
            "max": ["0.51"],
            "folder": ["p/ant/"],
        }
        page.reload()
        expect_first(page, "1 photo", "0009")
        page.go_back()
        with page.expect_download() as download:
            expect_first(page, "5 photos", "0010"), page.get_by_role("link", name="CSV").click()
        rows = csv.DictReader(Path(download.value.path()).read_text().splitlines())
        assert [row["index"] for row in rows] == ["10", "9", "7", "4", "1"]
        page.go_back()
        expect_first(page, "100 photos", "0298")
        expect(page.get_by_label("Highest score")).to_have_value("")
        page.get_by_label("Path contains").fill("nothing")
        expect(page.locator("#message")).to_contain_text("No photo matches")
        page.get_by_text("Clear the filters").click()
        page.locator("#statuses").get_by_text("Failed").click()
        expect_first(page, "1 photo", "broken")


def test_the_keyboard_alone_opens_photos_and_moves_past_the_first_page(page, animals):
    with viewing(animals) as (url, _):
        open_view(page, url)
        for key in ("Tab", "Enter", "ArrowRight", "ArrowDown", "ArrowUp", "ArrowRight", "Enter"):
            page.keyboard.press(key)
        details = page.locator("#details")
        expect(details.locator("#path")).to_have_text(os.path.abspath(f"p/{MARKUP}/0002.png"))
        expect(details.locator(".choice")).to_have_text([f"{MARKUP}0.50", "cow0.10"])
        expect(page.locator("#canvas img")).to_have_attribute("alt", "0002.png")
        own = Image.open(f"p/{MARKUP}/0002.png").getpixel((0, 0))
        assert colour_at(page, page.locator("#canvas"), 0.5, 0.5) == pytest.approx(own, abs=4)
        for number in range(3, 126):
            page.keyboard.press("ArrowRight")
            expect(details.locator("h2")).to_have_text(f"{number:04}.png")
        page.keyboard.press("Escape")
        expect(page.locator('.tile[data-id="125"]')).to_be_focused()
        assert view_of(page) == {}


def test_scrolling_loads_every_row_and_going_back_returns_to_the_place(page, animals):
    with viewing(animals) as (url, _):
        open_view(page, url)
        for count in (240, COUNT + 1):
            page.locator(".tile").last.scroll_into_view_if_needed()
            expect(page.locator(".tile")).to_have_count(count)
        (tile := page.locator('.tile[data-id="280"]')).scroll_into_view_if_needed()
        page.locator("#statuses").get_by_text("Failed").click()
        expect_first(page, "1 photo", "broken")
        page.go_back()
        expect(tile.locator("img")).to_be_in_viewport()


def test_a_cell_of_the_confusion_matrix_opens_its_photos(page, animals):
    with viewing(animals) as (url, _):
        open_view(page, url)
        page.get_by_role("link", name="Confusion matrix").click()
        expect(page.locator("#count")).to_have_text("90.0% accurate")
        page.get_by_label(f"bee taken for {MARKUP}: 10").click()
        expect_first(page, "10 photos", "0019")
        expect(page.locator(".tile .name").first).to_have_text("is bee")
        page.go_back()
        page.get_by_text("30 mistakes").click()
        expect_first(page, "30 photos", "0009")


def test_more_like_this_duplicates_and_a_photo_that_has_moved(page, animals):
    os.unlink("p/ant/0000.png")
    cat().save("p/ant/0006.png"), cat().resize((150, 100)).save("p/bee/0007.png")
    with viewing(animals) as (url, _):
        open_view(page, url)
        expect(page.locator(".tile").first).to_contain_text("This photo has been moved or deleted")
        page.locator('.tile[data-id="21"]').click()
        page.get_by_text("More like this").click()
        expect_first(page, "The 300 nearest", "0020")
        expect(page.locator("#photo")).to_be_hidden()
        page.get_by_role("link", name="Duplicates").click()
        page.get_by_label("Path contains").fill("0007")
        expect(page.locator(".tile .label")).to_have_text(["0006.png", "0007.png"])


def test_search_by_words(page, samples):
    model = transformers_models.save(transformers_models.siglip, Path("model"))
    results = client.run(model, samples, "r.parquet")
    names = [Path(one.path).name for one in client.search(results, "a dog")]
    with viewing("r.parquet") as (url, _):
        open_view(page, url)
        page.keyboard.press("/"), page.keyboard.type("a dog"), page.keyboard.press("Enter")
        expect(page.locator("#count")).to_have_text("The 4 nearest")
        expect(page.locator(".tile .label")).to_have_text(names)


def test_boxes_and_masks_lie_over_what_they_mark(page):
    scene = write_scene(Path("scene.jpg"), orientation=6)
    found = client.run(onnx_models.yolo(Path("yolo.onnx")), scene, "boxes.jsonl")
    client.run(
        onnx_models.colour_segmenter(Path("s.onnx")),
        scene,
        "masks.csv",
        kind="segment",
        pictures="m",
    )
    with viewing(found.output) as (url, _):
        open_view(page, url + "&photo=0")
        for name, channel in ("red", 0), ("blue", 2):
            box = page.locator("#canvas g").filter(has_text=name).locator("rect")
            assert (
                colour_at(page, box, 0.5, 0.5)[channel] > 240
                and max(colour_at(page, box, 0.2, 0.8)) < 20
            )
        expect(page.locator(".tile rect")).to_have_count(2)
        page.locator("#details .choice").filter(has_text="blue").hover()
        expect(page.locator("#canvas .marked")).to_contain_text("blue")
    with viewing("masks.csv") as (url, _):
        open_view(page, url + "&photo=0")
        expect(page.locator("#canvas .output")).to_be_visible()
        with_mask = colour_at(page, page.locator("#canvas"), 0.81, 0.57)
        page.get_by_label("Show the mask").uncheck()
        assert colour_at(page, page.locator("#canvas"), 0.81, 0.57) == pytest.approx(
            (0, 0, 255), abs=5
        )
        assert with_mask == pytest.approx((105, 111, 153), abs=6)  # class 2's colour, over blue


def test_a_functions_column_has_a_filter(page):
    paths = sorted(write_swatches(Path("p"), 9).iterdir())
    records = [
        {"path": str(path), "value": {"blur": n * 1.5, "kind": "ab"[n % 2]}}
        for n, path in enumerate(paths)
    ]
    with viewing(write_results(Path("r.parquet"), records)) as (url, _):
        open_view(page, url)
        page.get_by_label("blur from").fill("6"), page.get_by_label("kind is").select_option("b")
        expect_first(page, "2 photos", "0005")
        page.get_by_label("Order").select_option(label="blur, highest first")
        expect_first(page, "2 photos", "0007")


def test_a_phone_needs_no_sideways_scrolling_and_both_schemes_work(page, animals):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    with viewing(animals) as (url, process):
        open_view(page, url)
        assert max(colour_at(page, page.locator("header"), 0.01, 0.02)) < 40
        page.get_by_label("Switch between light and dark").click()
        assert min(colour_at(page, page.locator("header"), 0.01, 0.02)) > 240
        page.get_by_role("button", name="Filters").click()
        page.locator("#labels").get_by_text(MARKUP).click()
        expect_first(page, "100 photos", "0002")
        overflows = (
            "[document.documentElement, scroller].some((e) => e.scrollWidth > e.clientWidth)"
        )
        assert not page.evaluate(overflows)
        process.kill(), process.wait()
        page.locator("#labels").get_by_text("bee").click()
        expect(page.locator("#message")).to_contain_text("The viewer has stopped")


def test_a_running_jobs_rows_appear_as_they_come(page, brake, tiny):
    with local_cluster(Path("cluster").absolute(), 1) as cluster:
        job = cluster.client.jobs.submit(tiny, write_swatches(Path("p"), 1500), name="live")
        with viewing("job:live", "--cluster", cluster.folder) as (url, _):
            open_view(page, url)
            cluster.client.jobs.pause(job)
            expect(page.locator("#progress")).to_contain_text(
                re.compile(r"Job paused: \d+ of 1,500")
            )
            brake.unlink(), cluster.client.jobs.resume(job)
            expect_first(page, "1,500 photos", "0000")
            expect(page.locator("#progress")).to_be_hidden()


def test_scores_that_arrive_after_the_overview_are_drawn(page, animals):
    def as_before_the_first_row(route):
        overview = route.fetch().json()
        route.fulfill(json=overview | {"score_range": None, "has_labels": False, "rows": 0})

    page.route("**/api/status*", as_before_the_first_row)
    with viewing(animals) as (url, _):
        page.goto(url)
        expect(page.locator("#histogram div").first).to_be_attached()
        expect(page.locator("#statuses")).to_contain_text("Failed")
        page.unroute_all(behavior="wait")


def test_a_report_puts_what_needs_attention_first_and_filters_its_grid(page, animals):
    made = client.report(animals, "report.html", max_photos=60)
    page.goto(made.path.absolute().as_uri())
    headings = ["Errors", "The most confident mistakes", "The least confident", "Labels", "Photos"]
    expect(page.locator("h2")).to_have_text(headings)
    expect(page.get_by_text("The least confident")).to_be_in_viewport()
    expect(page.locator(".errors td")).to_have_text(["p/ant/broken.png", MARKUP])
    shown = page.locator("#grid .tile:visible")
    expect(shown).to_have_count(60)
    page.locator(".label-bars button").filter(has_text=MARKUP).click()
    expect(shown.locator(".label")).to_have_text([MARKUP] * 20)
    page.get_by_label("Order").select_option(label="Least confident first")
    scores = [float(tile.get_attribute("data-score")) for tile in shown.all()]
    assert scores == sorted(scores)
    page.get_by_label("Filter by label or path").fill("no such photo")
    expect(page.locator("output")).to_have_text("No photo matches.")
