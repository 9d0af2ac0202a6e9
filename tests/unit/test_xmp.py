"""XMP sidecars: exiftool reads the keywords back, and all that a sidecar held stays."""

import json
import os
import shutil
import subprocess
from difflib import SequenceMatcher
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal import client
from shoal.client.exports.xmp_keywords import EMPTY_PACKET, RDF, keywords_in, with_keywords
from tests.support.pictures import cat
from tests.support.result_files import ranked, write_results

needs_exiftool = pytest.mark.skipif(
    not shutil.which("exiftool"), reason="exiftool is not installed"
)
EDITED = f"""\ufeff<x:xmpmeta xmlns:x="adobe:ns:meta/"><!-- a comment -->\r
<r:RDF xmlns:r="{RDF}"><r:Description r:about="uuid:1"
  xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:crs="http://ns.adobe.com/camera-raw-settings/1.0/"
  xmlns:lr="http://ns.adobe.com/lightroom/1.0/" xmlns:digiKam="http://www.digikam.org/ns/1.0/"
  xmlns:dc="http://purl.org/dc/elements/1.1/"
  xmp:Rating="4" xmp:Label="two&#xA;lines > 1" crs:Exposure2012="+0.35">
  <dc:subject><r:Bag><r:li>Zo\u00eb</r:li><r:li>Cat</r:li></r:Bag></dc:subject>
  <lr:hierarchicalSubject><r:Bag><r:li>Pets|Cat</r:li></r:Bag></lr:hierarchicalSubject>
  <digiKam:TagsList><r:Seq/></digiKam:TagsList>
</r:Description></r:RDF></x:xmpmeta>""".encode()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exiftool(*arguments):
    return subprocess.run(["exiftool", *arguments], capture_output=True, check=True).stdout


def tags_of(path):
    return json.loads(exiftool("-json", "-XMP:all", "-Warning", "-struct", path))[0]


def export(*names, labels=("cat",), **options):
    for name in names:
        if not Path(name).exists():
            Path(name).parent.mkdir(exist_ok=True)
            cat().save(name, "JPEG")
    records = [ranked(name, *((label, 0.9) for label in labels)) for name in names]
    results = write_results(Path("r.csv"), records, options={"threshold": 0.5})
    return client.export(results, "xmp", **options)


def sidecars():
    return sorted(str(path) for path in Path().rglob("*") if path.suffix.lower() == ".xmp")


@needs_exiftool
def test_a_new_sidecar_has_the_labels_and_the_photos_own_keywords():
    cat().save("a.jpg")
    exiftool("-overwrite_original", "-XMP:Subject=holiday", "a.jpg")
    photo, labels = Path("a.jpg").read_bytes(), ["<b> & 'é' 猫", "cat, tabby"]
    assert export("a.jpg", labels=labels).written == 1 and Path("a.jpg").read_bytes() == photo
    assert tags_of("a.jpg.xmp") == {"SourceFile": "a.jpg.xmp", "Subject": ["holiday", *labels]}
    assert export("a.jpg", labels=labels).unchanged == 1


@needs_exiftool
def test_an_existing_sidecar_keeps_every_byte():
    Path("a.XMP").write_bytes(EDITED)
    before = tags_of("a.XMP")
    export("a.nef", labels=["cat", "in/out|side"])
    assert sidecars() == ["a.XMP"] and tags_of("a.XMP") == before | {
        "Subject": ["Zoë", "Cat", "in/out|side"],
        "HierarchicalSubject": ["Pets|Cat", "in/out side"],
        "TagsList": ["cat", "in out|side"],
    }
    changes = SequenceMatcher(None, EDITED, Path("a.XMP").read_bytes(), False).get_opcodes()
    assert {change[0] for change in changes} == {"equal", "insert"}


@needs_exiftool
def test_a_sidecar_without_keywords_gets_some():
    exiftool("-XMP:Rating=3", "-XMP:Title=Mine", "a.jpg.xmp")
    before = tags_of("a.jpg.xmp")
    export("a.jpg")
    assert tags_of("a.jpg.xmp") == before | {"Subject": ["cat"]}


@given(st.lists(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1), max_size=4))
def test_any_keywords_are_read_back_and_added_once(words):
    packet = with_keywords(EMPTY_PACKET, words)
    assert set(keywords_in(packet)) <= set(words) and keywords_in(packet)[:1] == words[:1]
    assert with_keywords(packet, words) == packet


def test_sidecars_are_named_for_the_programs_that_read_them():
    Path("c.xmp").write_bytes(EMPTY_PACKET)
    export("a.CR2", "a.jpg", "b.jpg", "c.jpg")
    assert sidecars() == ["a.jpg.xmp", "a.xmp", "b.jpg.xmp", "c.xmp"]
    export("a.jpg", labels=["only in the JPEG"])
    assert keywords_in(Path("a.xmp").read_bytes()) == ["cat"]
    export("a.CR2", sidecar_names="digikam"), export("b.jpg", sidecar_names="lightroom")
    assert {"a.CR2.xmp", "b.xmp"} < set(sidecars())


def test_a_dry_run_writes_nothing_and_another_place_mirrors_the_folders():
    assert export("x/a.jpg", "y/a.jpg", dry_run=True).written == 2 and not sidecars()
    export("x/a.jpg", "y/a.jpg", output="out")
    assert sidecars() == ["out/x/a.jpg.xmp", "out/y/a.jpg.xmp"]


@pytest.mark.parametrize(
    "content",
    [
        EDITED[:-20],
        b"<html/>",
        b'<!DOCTYPE x [<!ENTITY a "b">]><x/>',
        "<x/>".encode("utf-16"),
        b"<a>" * 999,
    ],
    ids=range(5),
)
def test_a_sidecar_that_is_not_understood_is_left_alone(content):
    Path("a.jpg.xmp").write_bytes(content)
    made = export("a.jpg", "b.jpg")
    assert (made.rows, made.failed) == (1, 1) and "is kept as it is" in made.first_errors[0]
    assert Path("a.jpg.xmp").read_bytes() == content and os.path.exists("b.jpg.xmp")
