"""Folders that cannot be listed, and telling a deleted file from a folder that has gone."""

import errno
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from shoal.actors.federation.data.datasets import open_set
from shoal.actors.inference.api.source_check import SourceCheck, SourceGone, only_files
from shoal.actors.inference.formats import InputFile, InputPage
from shoal.actors.inference.worker.decoding import Decoder
from shoal.actors.replication.api.local_files import files_under
from shoal.bus import Refused
from shoal.client import Options, UsageError
from shoal.client.inputs.content import ContentReader
from shoal.client.inputs.listing import Listing
from shoal.client.inputs.sources import FolderGone, require_folders_in
from shoal.client.jobs.pages import PageBuilder, all_new
from shoal.vision.records import DecodeConfig
from tests.support.permissions import unreadable

FILES = ["p/a/1.jpg", "p/a/2.jpg", "p/b/1.jpg", "p/b/2.jpg", "p/c/only.jpg", "p/top.jpg"]
DENIED = "cannot read the folder: Permission denied"
# Reading its first byte gives EIO.
BAD_SECTOR = "/proc/self/mem"


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FILES:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    Path("folders.txt").write_text("p/a\np/b\np/c\np/top.jpg\n")
    Path("files.txt").write_text("\n".join(FILES))


def drafts(inputs, uploads, skip_missing=False):
    return PageBuilder(ContentReader(), uploads, skip_missing).pages(all_new(inputs))


def errors_of(files):
    return {os.fsdecode(file.path): file.error for file in files if file.error}


def page_of(*arguments):
    inputs = list(Listing(arguments, set()).rooted())
    files = tuple(file for _, file in inputs)
    roots = tuple({root for root, _ in inputs if root is not None})
    return InputPage(os.getcwdb(), files, roots, only_files=only_files(files))


def worker_errors(page):
    """What a worker of `shoal run` makes of the page: each error row's reason, by path."""
    SourceCheck(page).require_folders()
    config = SimpleNamespace(waits=False, decoding=DecodeConfig())
    answers = Decoder(lambda file, digest: file.read(1), 1, config).files(page, 0)
    pairs = zip(page.files, answers, strict=True)
    return {os.fsdecode(f.path): answer.error for f, answer in pairs if type(answer) is not bytes}


def remove(folder):
    shutil.rmtree(folder)


def leave_mount_point(folder):
    remove(folder)
    os.mkdir(folder)


def leave_marked_mount_point(folder):
    leave_mount_point(folder)
    Path(folder, ".keep").touch()


def fail_below(monkeypatch, folder, number):
    """As a dead share does."""

    def failing(call):
        def wrapper(path, *arguments, **options):
            if f"{os.path.abspath(os.fsdecode(path))}/".startswith(f"{os.path.abspath(folder)}/"):
                raise OSError(number, os.strerror(number))
            return call(path, *arguments, **options)

        return wrapper

    for name in ("stat", "scandir"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))


@pytest.mark.parametrize("argument", ["p", "p/**/*.jpg", "p/*/*.jpg", "@folders.txt"])
def test_an_unreadable_subfolder_is_an_input_with_an_error(argument):
    with unreadable("p/b"):
        files = list(Listing([argument], set()))
    assert errors_of(files) == {"p/b": DENIED} and files[2].path == b"p/b"


@pytest.mark.parametrize("ending", ["", "/**/*.jpg", "/*/*.jpg"])
def test_an_unreadable_subfolder_of_a_url_is_too(tmp_path, ending):
    with unreadable("p/b"):
        files = list(Listing([f"file://{tmp_path}/p{ending}"], set()))
    assert errors_of(files) == {f"file://{tmp_path}/p/b": DENIED}


@pytest.mark.parametrize("pattern", ["p/*.jpg", "p/[ac]/*", "file://{}/p/[ac]/*"])
def test_an_unreadable_folder_that_a_glob_cannot_match_is_no_error(tmp_path, pattern):
    with unreadable("p/b"):
        assert errors_of(Listing([pattern.format(tmp_path)], set())) == {}


@pytest.mark.parametrize("ending", ["", "/*", "/*/*", "/**", "/**/1.jpg", "/[ab]/?.jpg", "/**/b/*"])
def test_a_url_means_the_files_that_fsspec_finds(tmp_path, ending):
    system = fsspec.filesystem("file")
    found = (system.glob if ending else system.find)(f"{tmp_path}/p{ending}")
    listed = [os.fsdecode(file.path) for file in Listing([f"file://{tmp_path}/p{ending}"], set())]
    assert listed == [f"file://{path}" for path in found if os.path.isfile(path)]


def test_folders_that_cannot_be_entered_are_named():
    os.symlink("../unplugged", "p/drive")
    os.symlink("nowhere", "p/notes.txt")
    os.mkdir("p/b/inner")
    with unreadable("p/b", 0o444):
        assert errors_of(Listing(["p"], set())) == {
            "p/b/inner": DENIED,
            "p/drive": "cannot read the folder: No such file or directory",
        }
        assert errors_of(Listing(["p/b/*.jpg"], set())) == {"p/b": DENIED}


def test_a_put_and_a_training_do_not_skip_an_unreadable_folder_either():
    failures = []
    os.mkdir("p/a/inner")
    with unreadable("p/a/inner"):
        list(files_under("p", "p", lambda *failure: failures.append(failure)))
        with pytest.raises(Refused, match="Permission denied"):
            open_set(Path("p"))
    assert failures == [("p/a/inner", "Permission denied")]


@pytest.mark.parametrize("argument", ["rows.json", "@list.txt", "link.jpg", "p"])
def test_the_output_may_not_be_an_input(argument):
    Path("rows.json").touch()
    Path("list.txt").write_text("rows.json")
    os.symlink("rows.json", "link.jpg")
    os.symlink("../rows.json", "p/link.jpg")
    with pytest.raises(UsageError, match="both an input and the output"):
        list(Listing([argument], {os.path.realpath("rows.json")}))


@pytest.mark.parametrize("argument", ["p", "p/**/*.jpg", "@files.txt", "file://{}/p"])
@pytest.mark.parametrize("folder", ["p", "p/b"])
@pytest.mark.parametrize("unplug", [remove, leave_mount_point, leave_marked_mount_point])
def test_a_folder_that_has_gone_gives_no_error_rows(tmp_path, argument, folder, unplug):
    page = page_of(argument.format(tmp_path))
    unplug(folder)
    with pytest.raises(SourceGone, match=f"{tmp_path}/{folder}/: "):
        worker_errors(page)
    with pytest.raises(FolderGone, match=f"{tmp_path}/{folder}/: "):
        require_folders_in(page)
    skipping = replace(page, roots=(), skips_missing=True)
    assert len(worker_errors(skipping)) == sum(name.startswith(folder) for name in FILES)


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.ENOTCONN])
def test_a_dead_share_has_gone(monkeypatch, number):
    page = page_of("p")
    fail_below(monkeypatch, "p/b", number)
    with pytest.raises(SourceGone, match=f"p/b/: {os.strerror(number)}"):
        worker_errors(page)
    with pytest.raises(SourceGone, match=f"p/b/: {os.strerror(number)}"):
        worker_errors(page_of("@files.txt"))
    with pytest.raises(FolderGone, match=f"p/b: {os.strerror(number)}"):
        page_of("p")
    assert list(errors_of(Listing(["p"], set(), Options(skip_missing=True)))) == ["p/b"]


def test_a_subfolder_that_hangs_has_gone(monkeypatch):
    page = replace(page_of("p").part(2, 1), source_timeout_s=0.5)
    released = threading.Event()
    monkeypatch.setattr(os, "scandir", lambda folder: released.wait())
    with pytest.raises(SourceGone, match="p/b/: it does not answer"):
        SourceCheck(page).require_folders()
    released.set()


def test_one_bad_sector_is_an_error_row_and_a_drive_that_fails_for_all_has_gone(monkeypatch):
    def failing_open(path, *arguments, **options):
        return real_open(BAD_SECTOR if path.endswith(failing) else path, *arguments, **options)

    page, real_open = page_of("p"), open
    monkeypatch.setattr("builtins.open", failing_open)
    failing = b"b/1.jpg", b"c/only.jpg"
    assert worker_errors(page) == dict.fromkeys(
        ["p/b/1.jpg", FILES[4]], "cannot read the file: Input/output error"
    )
    failing = b"b/1.jpg", b"b/2.jpg"
    with pytest.raises(SourceGone, match="p/b/: Input/output error"):
        worker_errors(page)


@pytest.mark.parametrize("argument", ["p", "@files.txt", "p/c"])
def test_a_deleted_file_gets_an_error_row_even_if_its_folder_is_left_empty(argument):
    page = page_of(argument)
    deleted = {"p/a/1.jpg", "p/c/only.jpg"} & {os.fsdecode(file.path) for file in page.files}
    for name in deleted:
        os.unlink(name)
    assert worker_errors(page) == dict.fromkeys(deleted, "no such file")
    require_folders_in(page)


def test_links_to_a_drive_that_has_gone_give_no_error_rows():
    os.mkdir("links")
    for name, target in {"0.jpg": "p/top.jpg", "1.jpg": "p/b/1.jpg", "2.jpg": "p/b/2.jpg"}.items():
        os.symlink(f"../{target}", f"links/{name}")
    page = page_of("links")
    leave_mount_point("p/b")
    with pytest.raises(SourceGone, match="p/b/: it is empty"):
        worker_errors(page)
    listing = Listing(["links"], set())
    list(listing)
    with pytest.raises(FolderGone, match="p/b/: it is empty"):
        require_folders_in(page, None, listing.covers, listing.has_missing_files)


@pytest.mark.parametrize(
    "arguments, asks_for_it",
    [
        (["p"], True),
        (["p/*/*.jpg"], True),
        (["@files.txt"], True),
        (["@folders.txt"], True),
        (["p/a", "p/top.jpg"], False),
    ],
)
def test_a_folder_that_has_gone_matters_only_if_it_is_still_asked_for(
    tmp_path, arguments, asks_for_it
):
    remove("p/b")
    listing = Listing(arguments, set())
    list(listing)
    assert listing.covers(os.fsencode(tmp_path / "p/b")) == asks_for_it


@pytest.mark.parametrize("argument", ["p", "@files.txt", "@folders.txt"])
@pytest.mark.parametrize("unplug", [remove, leave_mount_point])
@pytest.mark.parametrize("listed", [1, 2, 3])
def test_a_drive_that_goes_while_it_is_listed_stops_the_listing(argument, unplug, listed):
    files = iter(Listing([argument], set()))
    for _ in range(listed):
        next(files)
    unplug("p")
    with pytest.raises(FolderGone, match="p/: "):
        list(files)


def test_an_upload_keeps_what_it_has_read_and_stops_at_a_folder_that_has_gone():
    inputs = list(Listing(["p"], set()).rooted())
    os.unlink("p/a/2.jpg")
    remove("p/b")
    pages = drafts(inputs, uploads=True)
    assert [file.error for file in next(pages).files] == [None, "no such file"]
    with pytest.raises(FolderGone, match="p/b/: No such file"):
        next(pages)
    (page,) = drafts(inputs, uploads=True, skip_missing=True)
    assert list(errors_of(page.files)) == FILES[1:4]


@given(st.lists(st.lists(st.sampled_from("ab"), max_size=3).map(lambda parts: [*parts, ""])))
def test_only_files_are_those_with_no_other_at_or_below_their_folder(folders):
    paths = {
        f"{'/'.join(parts)}{index}.jpg": "/".join(parts) for index, parts in enumerate(folders)
    }
    alone = {p for p, folder in paths.items() if sum(o.startswith(folder) for o in paths) == 1}
    assert only_files(InputFile(p.encode(), b"") for p in paths) == {p.encode() for p in alone}
