"""Zip and tar archives and Parquet data sets: listed, read in place, damaged, and too large."""

import gzip
import io
import os
import struct
import tarfile
import zipfile
from functools import partial
from random import Random
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet
import pytest

from shoal.client import Options, ShoalError, UsageError
from shoal.client.inputs.filters import skipped_in_words
from shoal.client.inputs.kept import unpack_kept
from shoal.client.inputs.listing import Listing
from shoal.client.inputs.member_cache import MemberCache
from shoal.client.outputs.pictures import PictureDestination
from shoal.vision.containers import members as limits
from shoal.vision.containers import reader, tar_files, zip_files
from shoal.vision.images.inputs import BadImage
from tests.support.containers import (
    contents,
    listed,
    noise_png,
    some_images,
    write_data_set,
    write_folder,
    write_tar,
    write_zip,
)
from tests.support.web import web_server

IMAGES = some_images(10)
TARS = ["a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz", "a.tar.zst"]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, name, members=IMAGES):
    return (write_zip if name.lower().endswith(".zip") else write_tar)(folder / name, members)


def expected(name, members=IMAGES):
    return [(f"{name}::{member}", content) for member, content in members.items()]


def good(rows):
    return [row for row in rows if isinstance(row[1], bytes)]


class Pipe(io.BytesIO):
    """Makes `zipfile` put each member's sizes after its data, as streaming writers do."""

    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize("name", ["a.zip", "A.ZIP", *TARS])
def test_each_image_of_an_archive_is_an_input(tmp_path, name):
    others = {"dir/000.json": b"{}", "__MACOSX/dir/._000.png": b"x", "inner.zip": b"x"}
    write(tmp_path, name, IMAGES | others)
    assert contents(name) == expected(name)
    list(listing := Listing([name], set()))
    assert listing.skipped == {".json": 1, "hidden": 1, "archives or videos within archives": 1}
    assert contents(name, exclude="00[1-9].png") == expected(name)[:1]
    url = f"file://{tmp_path}/{name}"
    assert contents(url) == expected(url)
    for given in name, url:
        assert contents(given, exclude=f"{given}::dir/000.png") == expected(given)[1:]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_every_usual_compression_of_zip_is_read(tmp_path, method):
    write_zip(tmp_path / "a.zip", IMAGES, method)
    assert contents("a.zip") == expected("a.zip")


def test_zip64_and_an_archive_behind_a_program_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    content = write_zip(tmp_path / "a.zip", IMAGES).read_bytes()
    assert b"PK\6\6" in content
    (tmp_path / "b.zip").write_bytes(b"#!/bin/sh\n" * 50 + content)
    assert contents("a.zip", "b.zip") == expected("a.zip") + expected("b.zip")


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_long_and_accented_names_are_kept(tmp_path, format):
    members = {f"{'é' * 400}/x.png": noise_png(0), "./b c.png": noise_png(1)}
    write_tar(tmp_path / "a.tar", members, format), write_zip(tmp_path / "a.zip", members)
    assert contents("a.tar", "a.zip") == expected("a.tar", members) + expected("a.zip", members)


def test_a_zip_from_old_windows_has_its_names_in_code_page_437(tmp_path):
    content = write_zip(tmp_path / "a.zip", {"caf_.png": b"x"}).read_bytes()
    (tmp_path / "a.zip").write_bytes(content.replace(b"caf_", b"caf\x82"))
    assert contents("a.zip") == [("a.zip::café.png", b"x")]


def test_archives_are_read_by_glob_but_not_in_a_folder_that_is_searched(tmp_path):
    (folder := tmp_path / "p/deep").mkdir(parents=True)
    write(folder.parent, "a.tar"), write(folder, "b.tar.gz"), write(folder, "c.zip")
    assert not list(listing := Listing(["p"], set()))
    assert listing.skipped == {".tar": 1, ".tar.gz": 1, ".zip": 1}
    assert "name it as an input" in skipped_in_words(listing.skipped)
    assert contents("p/*.tar") == contents("p/*") == expected("p/a.tar")
    assert contents("p/**/*.zip") == expected("p/deep/c.zip")


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_a_rows_path_can_be_an_input_again(tmp_path, name):
    write(tmp_path, name)
    lines = [f"{name}::dir/007.png", f"{name}::dir/002.png", f"{name}::no.png", "b.zip::x.png"]
    (tmp_path / "list").write_text("\n".join(lines))
    values = IMAGES["dir/007.png"], IMAGES["dir/002.png"], "no such member", "no such file"
    assert contents("@list") == [*zip(lines, values, strict=True)]
    assert contents(lines[0]) == [(lines[0], values[0])]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.xz", "streamed.zip"])
def test_an_archive_that_is_cut_gives_what_it_has_and_an_error(tmp_path, name):
    members = some_images(10, side=100)
    path = write(tmp_path, name, members)
    whole = write_zip(Pipe(), members).getvalue() if "streamed" in name else path.read_bytes()
    path.write_bytes(whole[: int(len(whole) * 0.54)])
    rows = contents(name)
    assert rows[:5] == good(rows) == expected(name, members)[:5]
    assert [row[0] for row in rows[5:]] == [f"{name}::dir/005.png", name]
    assert "cut short" in rows[-1][1]


def test_a_list_in_any_order_does_not_read_a_compressed_tar_for_each_member(tmp_path, monkeypatch):
    rows, opened, start = [], [], tar_files.TarStream.__init__
    for number in range(12):
        write(tmp_path, name := f"{number}.tar.gz", members := some_images(20, first=20 * number))
        rows += expected(name, members)
    Random(0).shuffle(rows)
    (tmp_path / "list").write_text("\n".join(path for path, _ in rows))
    monkeypatch.setattr(tar_files.TarStream, "__init__", lambda *a: opened.append(start(*a)))
    assert contents("@list") == rows and len(opened) <= 5 * 12


def test_a_compressed_tar_is_read_in_any_order_with_a_full_temporary_folder(tmp_path, monkeypatch):
    write(tmp_path, "a.tar.gz", members := some_images(20))
    rows = expected("a.tar.gz", members)[::-1]
    (tmp_path / "list").write_text("\n".join(path for path, _ in rows))
    monkeypatch.setattr(
        reader, "tempfile", SimpleNamespace(TemporaryFile=partial(open, "/dev/full", "r+b"))
    )
    assert contents("@list") == rows


def test_fsspecs_own_form_for_a_member_is_read(tmp_path):
    write(tmp_path, "a.zip")
    assert [content for _, content in contents("zip://dir/*.png::a.zip")] == [*IMAGES.values()]


def test_a_cut_zip_is_not_taken_for_a_zip_within_it(tmp_path):
    inner = write(tmp_path, "inner.zip", some_images(2, first=90)).read_bytes()
    path = write_zip(tmp_path / "a.zip", IMAGES | {"inner.zip": inner}, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes()[:-100])
    *rows, (_, error) = contents("a.zip")
    assert rows == expected("a.zip") and "cut short" in error


def test_damage_in_the_middle_costs_only_that_member(tmp_path):
    for name, member_offset in ("a.zip", 100), ("a.tar", 0):
        path = write(tmp_path, name)
        offset, content = listed(name)[3].member.offset, bytearray(path.read_bytes())
        content[offset + member_offset : offset + member_offset + 8] = b"garbage!"
        path.write_bytes(content)
        rows = contents(name)
        assert len(rows) == 10 and "damaged" in rows[3][1]
        assert good(rows) == expected(name)[:3] + expected(name)[4:]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_download_that_is_still_all_zeros_gets_an_error(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(1 << 20))
    ((path, error),) = contents(name)
    assert path == name and "only zeros" in error


@pytest.mark.parametrize("comment_bytes", [46 + len("dir/001.png"), 0xFFFF])
def test_a_damaged_length_in_a_zips_directory_hides_no_member(tmp_path, comment_bytes):
    content = bytearray((path := write(tmp_path, "a.zip")).read_bytes())
    struct.pack_into("<H", content, content.index(b"PK\1\2") + 32, comment_bytes)
    path.write_bytes(content)
    assert good(rows := contents("a.zip")) == expected("a.zip") and "damaged" in rows[-1][1]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.zst", "a.parquet"])
def test_any_damage_gives_rows_and_never_an_exception(tmp_path, name):
    path = tmp_path / name
    write_data_set(path, IMAGES) if name.endswith("parquet") else write(tmp_path, name)
    whole, random = path.read_bytes(), Random(0)
    for _ in range(60):
        content = bytearray(whole[: random.choice([len(whole), random.randrange(len(whole))])])
        for _ in range(random.randrange(8) if content else 0):
            content[random.choice([1, -1]) * random.randrange(min(len(content), 900))] ^= 0xFF
        path.write_bytes(content)
        try:
            rows = contents(name)
        except ShoalError as error:
            assert "no column with images" in str(error)
            continue
        assert rows
        if name == "a.zip":  # only it has a checksum for each member
            assert {content for _, content in good(rows)} <= {*IMAGES.values()}


def test_what_is_no_archive_is_one_error_row(tmp_path):
    for name in ("a.zip", "a.tar", "a.tar.gz", "a.parquet"):
        (tmp_path / name).write_text("<html>" * 200)
        ((path, error),) = contents(name)
        assert path == name and error.startswith("not a ")


def test_links_and_encrypted_members_are_error_rows(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, "elsewhere.png"
        archive.addfile(link)
    content = bytearray(write_zip(tmp_path / "a.zip", {"x.png": b"x"}).read_bytes())
    content[content.index(b"PK\1\2") + 8] |= 1
    (tmp_path / "a.zip").write_bytes(content)
    (_, link_error), (_, locked_error) = contents("a.tar", "a.zip")
    assert "is a link" in link_error and "encrypted" in locked_error


def test_a_member_of_a_replaced_tar_is_not_taken_for_another(tmp_path):
    write(tmp_path, "a.tar")
    file = next(iter(listing := Listing(["a.tar"], set())))
    write(tmp_path, "a.tar", some_images(10, first=50))
    with pytest.raises(BadImage, match="has changed"):
        listing.reader.read(file)


def test_an_archive_that_expands_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    members = {f"{number}.png": bytes(1 << 20) for number in range(20)}
    write(tmp_path, "a.zip", members), write(tmp_path, "a.tar.xz", members)
    assert contents("a.zip") == [("a.zip", limits.EXPANDS_TOO_MUCH)]
    (tmp_path / "empty.tgz").write_bytes(gzip.compress(tarfile.TarInfo("a.png").tobuf() * 1000))
    assert (
        len(listed("empty.tgz")) < 200 and listed("empty.tgz")[-1].error == limits.EXPANDS_TOO_MUCH
    )
    rows = contents("a.tar.xz")
    assert len(rows) <= 3 and rows[-1] == ("a.tar.xz", limits.EXPANDS_TOO_MUCH)


def test_a_zip_member_gives_no_more_than_it_declares(tmp_path):
    content = bytearray(write_zip(tmp_path / "a.zip", {"x.png": bytes(1 << 24)}).read_bytes())
    size_at = content.index(b"PK\1\2") + 24
    for declared, error in (100, "the member is damaged"), (1 << 30, limits.MEMBER_TOO_LARGE):
        content[size_at : size_at + 4] = struct.pack("<I", declared)
        (tmp_path / "a.zip").write_bytes(content)
        assert contents("a.zip") == [("a.zip::x.png", error)]


def test_too_many_members_and_a_huge_header_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(zip_files, "MAX_MEMBERS", 9)
    write(tmp_path, "a.zip")
    assert contents("a.zip") == [("a.zip", limits.TOO_MANY_MEMBERS)]
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 1 << 32
    (tmp_path / "a.tgz").write_bytes(gzip.compress(header.tobuf(tarfile.GNU_FORMAT)))
    assert contents("a.tgz") == [("a.tgz", "the archive has a header of over 1 MiB")]


def test_a_members_name_stays_inside_the_folder_of_pictures(tmp_path):
    names = ["../../up.png", "/etc/root.png", "a/../../b.png", "..\\..\\c.png", "d/x.png"]
    write_tar(tmp_path / "in.tar.gz", dict.fromkeys(names, b"x"))
    named = PictureDestination("out", False).name(Listing(["in.tar.gz"], set()).rooted())
    targets = ["in/up.png", "in/etc/root.png", "in/a/b.png", "in/c.png", "in/d/x.png"]
    assert [file.target for _, file in named] == targets


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_an_archive_on_the_web_is_not_fetched_for_each_member(tmp_path, name, has_ranges):
    members = some_images(30, side=300)
    whole = write(tmp_path, name, members).read_bytes()

    def answer(request):
        if not (has_ranges and "Range" in request.headers):
            return 200, {"Accept-Ranges": "bytes"} if has_ranges else {}, whole
        return 206, {}, whole[int(request.headers["Range"].strip("bytes=-")) :]

    with web_server(answer) as server:
        server.handle_error = lambda *_: None  # the client hangs up on what it does not need
        url = f"{server.url}/{name}?signature=1"
        assert contents(url) == expected(url, members)
    assert len(server.requests) <= (6 if name == "a.zip" else 1)


def test_an_unchanged_tar_is_not_listed_again(tmp_path, monkeypatch):
    def paths():
        listing = Listing(["a.tar.gz"], set())
        listing.expander.cache = cache = MemberCache(tmp_path / "cache")
        files = list(listing)
        cache.drop_unused(), cache.close()
        return [(listing.reader.read(file), file.content is None) for file in files]

    write(tmp_path, "a.tar.gz")
    assert paths() == [(content, False) for content in IMAGES.values()]
    assert paths() == [(content, True) for content in IMAGES.values()]
    (tmp_path / "cache").write_bytes(b"damaged" * 1000)
    assert paths() == [(content, False) for content in IMAGES.values()]
    write(tmp_path, "a.tar.gz", changed := some_images(3, first=20))
    assert paths() == [(content, False) for content in changed.values()]


def test_a_data_set_gives_a_row_for_each_of_its_rows(tmp_path):
    (tmp_path / "set").mkdir()
    write_data_set(tmp_path / "set/part-0.parquet", IMAGES, label=range(10))
    pyarrow.parquet.write_table(pa.table({"blob": [b"other"]}), tmp_path / "set/other.parquet")
    rows = [(f"set/part-0.parquet::{n}", content) for n, content in enumerate(IMAGES.values())]
    for argument in "set", "set/part-0.parquet", "@set/part-0.parquet", "set/p*.parquet":
        assert contents(argument) == rows
    assert contents(rows[7][0], rows[1][0]) == [rows[7], rows[1]]
    list(listing := Listing(["set"], set()))
    assert listing.skipped == {".parquet": 1}
    kept = [unpack_kept(file.kept) for file in listed("set", keep="label")]
    assert kept == [{"label": number} for number in range(10)]
    with pytest.raises(ShoalError, match="write @set/other"):
        listed("set/other.parquet")


def test_the_image_column_of_a_data_set_may_be_plain_bytes_and_must_be_clear(tmp_path):
    images = [*IMAGES.values()][:2]
    table = pa.table({"photo": [images[0], None], "mask": images, "id": [b"a", b"b"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(UsageError, match=r"--path-column: 'photo', 'mask'$"):
        listed("a.parquet")
    assert "--path-column" in listed(".")[0].error
    (_, first), (_, second) = contents("a.parquet", path_column="Photo")
    assert first == images[0] and second == "the row has no image in the column photo"


def test_a_sample_is_seeded_in_order_and_mostly_stays_as_files_are_added(tmp_path):
    write_folder(tmp_path, {f"p/{number:03}.png": b"" for number in range(300)})
    draw = [file.path for file in listed("p", sample=30)]
    assert len(set(draw)) == 30 and draw == sorted(draw) and draw[-1] > b"p/200"
    assert draw == [file.path for file in listed("p", sample=30, seed=0)]
    assert len({*draw} & {file.path for file in listed("p", sample=30, seed=1)}) < 10
    write_folder(tmp_path, {f"p/{number:03}b.png": b"" for number in range(10)})
    assert len({*draw} & {file.path for file in listed("p", sample=30)}) >= 26
    assert len(listed("p", sample=1000)) == 310
    write(tmp_path, "a.tar.gz")
    assert len({*contents("a.tar.gz", sample=4)} & {*expected("a.tar.gz")}) == 4
    with pytest.raises(UsageError, match="--seed goes with --sample"):
        Options(seed=1)


def test_the_public_archives_have_three_photos_each(public_data):
    for path in (public_data / "failing/archives").iterdir():
        assert len(good(contents(os.fspath(path)))) == 3
