import os
import threading
from pathlib import Path

import pytest

from shoal.client import Options, ShoalError
from shoal.client.inputs.arguments import Arguments
from shoal.client.inputs.listing import Listing
from shoal.client.inputs.sources import sources_of


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = "b.JPG a.png a/z.HeIc a/deep/y.jpg c.jpg notes.txt ._b.JPG .thumbs/t.jpg"
    for name in names.split():
        touch(f"p/{name}")


def touch(path):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    open(path, "w").close()


def listed(*arguments):
    return [os.fsdecode(file.path) for file in Listing(arguments, set())]


EVERYTHING = ["p/a/deep/y.jpg", "p/a/z.HeIc", "p/a.png", "p/b.JPG", "p/c.jpg"]


def test_a_folder_is_searched_in_name_order_and_skips_are_counted():
    listing = Listing(["p"], set())
    assert [os.fsdecode(file.path) for file in listing] == EVERYTHING
    assert listing.skipped == {"hidden": 2, ".txt": 1}


def test_arguments_keep_their_order_and_a_named_file_is_always_taken():
    arguments = ["p/c.jpg", "p/notes.txt", "p/._b.JPG", "p/c.jpg"]
    assert listed(*arguments) == arguments


@pytest.mark.parametrize(
    "pattern, expected",
    [
        ("p/*.jpg", ["p/c.jpg"]),
        ("p/[ab].*", ["p/a.png", "p/b.JPG"]),
        ("p/**/*.jpg", ["p/a/deep/y.jpg", "p/c.jpg"]),
        ("**/deep", ["p/a/deep/y.jpg"]),
        *((f"p/**/d*{end}", EVERYTHING[:1]) for end in ["", "/", "/**", "/**/*"]),
        *((pattern, EVERYTHING[:2]) for pattern in ["p/*/", "p/*/**/*", "**/[ad]*/"]),
        ("p/._*", ["p/._b.JPG"]),
        ("*/a/*", EVERYTHING[:2]),
        *((pattern, EVERYTHING) for pattern in ["p/*", "p/**", "p/**/*", "**", "*/**", "p/**/*.*"]),
    ],
)
def test_globs(pattern, expected):
    assert listed(pattern) == expected


def test_a_name_that_looks_like_a_glob_or_a_list_is_taken_as_it_is():
    touch("trip [2019]/x.jpg")
    touch("@home.jpg")
    assert listed("trip [2019]", "@home.jpg") == ["trip [2019]/x.jpg", "@home.jpg"]


@pytest.mark.parametrize("argument", ["p", "p/**/*.*"])
def test_link_loops_end_and_other_links_are_followed(argument):
    touch("elsewhere/e.jpg")
    touch("beside.jpg")
    for link, target in {"a/up": "..", "a/self": ".", "top": "..", "x": "../elsewhere"}.items():
        os.symlink(target, f"p/{link}")
    os.symlink("y.jpg", "p/y.jpg")
    assert listed(argument) == [*EVERYTHING, "p/x/e.jpg", "p/y.jpg"]


def test_the_runs_own_files_are_passed_over_in_silence():
    touch("p/out.csv")
    touch("p/out.csv.shoal/lock")
    listing = Listing(["p"], {os.path.realpath(f"p/out.csv{end}") for end in ("", ".shoal")})
    assert len(list(listing)) == 5 and listing.skipped == {"hidden": 2, ".txt": 1}


def test_a_list_is_read_as_people_save_it(tmp_path):
    touch("p/café.jpg")
    touch(" spaced.jpg")
    text = '\ufeffp/c.jpg\r\n\r\n  p/café.jpg \r\n"p/b.JPG"\r\n spaced.jpg\r\np/a\r\ngone.jpg'
    (tmp_path / "list.txt").write_bytes(text.encode() + b"\nlatin\xe9.jpg\n")
    assert listed("@list.txt") == [
        *("p/c.jpg", "p/café.jpg", "p/b.JPG", " spaced.jpg", *EVERYTHING[:2]),
        *("gone.jpg", "latin\udce9.jpg"),
    ]


@pytest.mark.parametrize(
    "argument, cause",
    [
        ("nowhere", "cannot read nowhere: No such file"),
        ("p/*.gif", "no image matches"),
        ("@nowhere", "cannot read the list"),
        ("@utf16", "UTF-16"),
        ("@long", "over 4,095 characters"),
        ("store://x", "cluster's store"),
        ("nonesuch://x", "Protocol not known"),
    ],
)
def test_inputs_that_mean_nothing_are_named(tmp_path, argument, cause):
    (tmp_path / "utf16").write_text("p/c.jpg", "utf-16")
    (tmp_path / "long").write_text("x" * 10_000)
    with pytest.raises(ShoalError, match=cause):
        listed("p", argument)


def test_a_url_prefix_is_listed_like_a_folder(tmp_path):
    assert listed(f"file://{tmp_path}/p") == [f"file://{tmp_path}/{path}" for path in EVERYTHING]
    assert listed(f"file://{tmp_path}/p/*.jpg") == [f"file://{tmp_path}/p/c.jpg"]


NAS_FOLDERS = [
    *("@eaDir", "#recycle", "#snapshot", "@Recycle", "$RECYCLE.BIN", "$Recycle.Bin"),
    *("__MACOSX", "RECYCLER", "System Volume Information"),
]


@pytest.mark.parametrize("argument", ["p", "p/**/*.*", "file://{}/p"])
def test_the_folders_of_a_nas_or_an_operating_system_are_skipped(tmp_path, argument):
    for folder in NAS_FOLDERS:
        touch(f"p/a/{folder}/z.HeIc/thumb.jpg")
    listing = Listing([argument.format(tmp_path)], set())
    assert len(list(listing)) == len(EVERYTHING) and listing.skipped["hidden"] == 11


def test_such_a_folder_is_searched_if_it_is_named_and_ordinary_words_are_not_skipped():
    for path in "p/#recycle/x.jpg", "q/recycler/x.jpg", "q/recycled/x.jpg":
        touch(path)
    assert listed("p/#recycle", "*/#recycle/*") == ["p/#recycle/x.jpg"] * 2
    assert len(listed("q")) == 2


def test_skipped_files_are_counted_by_extension_within_a_limit():
    for name in ["a.MOV", "b.mov", "README", "c.not an extension"]:
        touch(f"q/{name}")
    assert not list(listing := Listing(["q"], set()))
    assert listing.skipped == {".mov": 2, "without an extension": 1, "with other extensions": 1}
    for number in range(300):
        touch(f"q/part.{number}")
    assert not list(listing := Listing(["q"], set()))
    assert len(listing.skipped) < 110 and listing.skipped.total() == 304
    assert len(str(listing.emptiness())) < 200


@pytest.mark.parametrize("arguments", [["p"], ["p/**"], ["file://{}/p"], ["{}/p"], EVERYTHING])
@pytest.mark.parametrize(
    "globs, gone",
    [
        (["deep"], "y.jpg"),
        (["a/"], "y.jpg z.HeIc"),
        (["*.jpg"], "y.jpg b.JPG c.jpg"),
        (["a/*.heic", "c.*"], "z.HeIc c.jpg"),
        (["**/deep/**"], "y.jpg"),
        (["p/a/deep/*"], "y.jpg"),
        (["ee", ""], ""),
    ],
)
def test_exclude(tmp_path, arguments, globs, gone):
    listing = Listing([text.format(tmp_path) for text in arguments], set(), Options(exclude=globs))
    names = {os.path.basename(os.fsdecode(file.path)) for file in listing}
    assert names == set(map(os.path.basename, EVERYTHING)) - set(gone.split())
    assert bool(listing.skipped["excluded"]) == bool(gone)


def test_exclude_takes_whole_paths_and_spares_the_folders_above_the_one_searched(tmp_path):
    def count(argument, glob):
        return len(list(Listing([argument], set(), Options(exclude=[glob]))))

    assert count("p", f"{tmp_path}/p/a") == count(f"{tmp_path}/p", "./p/a") == 3
    assert count(f"{tmp_path}/p", tmp_path.name) == count("p/a/deep", "a") + 4 == 5
    assert count("p/a", "a") == count("p/*.jpg", "c.jpg") == 0
    touch("p/cafe\u0301/x.jpg")
    assert count("p", "CAFÉ") == 5


@pytest.mark.parametrize(
    ("paths", "sources"),
    [
        (["a.jpg", "b.jpg"], {""}),
        (["./d/a.jpg", "./d/b.jpg"], {"./d/"}),
        (["/m/a.jpg"], {"/m/"}),
        ([f"/{tree}/p/{n}/x.jpg" for tree in "ab" for n in range(20)], {"/", "/a/p/", "/b/p/"}),
        ([*["d/a.jpg"] * 30, *["http://rare/a.jpg"] * 2], {"d/"}),
        (
            ["s3://one/a", "s3://one/b", "http://two/a", "http://two/b"],
            {"s3://one/", "http://two/"},
        ),
    ],
)
def test_the_sources_of_named_files_are_the_folders_and_servers_that_many_share(paths, sources):
    assert sources_of(map(str.encode, paths), len(paths)) == set(map(str.encode, sources))


@pytest.mark.parametrize("name", ["list", "list.csv"])
def test_a_list_from_a_pipe_can_be_made_repeatable(name):
    os.mkfifo(name)
    threading.Thread(target=Path(name).write_text, args=["p/c.jpg\n" * 5000]).start()
    (arguments := Arguments(f"@{name}")).make_repeatable()
    assert [len([*Listing(arguments, set())]) for _ in range(2)] == [5000, 5000]


def test_a_plain_list_with_a_tables_name_is_read_from_a_pipe():
    os.mkfifo("list.csv")
    threading.Thread(target=Path("list.csv").write_text, args=["p/c.jpg\r\np/a.png"]).start()
    assert listed("@list.csv") == ["p/c.jpg", "p/a.png"]
