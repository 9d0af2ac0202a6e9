"""Row files, the index of earlier rows, finding duplicates, and the coordinator's part in both."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.actors.coordinator.batches.backlog import Backlog
from shoal.actors.coordinator.entries import JobRetried, JobSubmitted, PagesAdded
from shoal.actors.coordinator.messages.jobs import JobSpec, Page, Shortcuts
from shoal.actors.coordinator.messages.rows import BlockCommitted, JobRows, RowRange
from shoal.actors.coordinator.table import JobTable
from shoal.actors.inference.formats import InputFile, InputPage, encode_page
from shoal.bus import pack, unpack
from shoal.bus.atomic_files import UnreadableFormat
from shoal.client.inputs.content import ContentReader
from shoal.client.outputs.arrow_tables import data_frame_of
from shoal.client.outputs.files import Output
from shoal.client.results.rows import RowBlock, RowBlocks, RowCounts
from shoal.client.reuse.duplicates import DuplicateFinder
from shoal.client.reuse.earlier import EarlierRows
from shoal.client.reuse.planner import checked_result
from shoal.client.reuse.row_file import RowFile, RowFileWriter
from shoal.vision.functions.parameters import callable_may_use_path, source_may_use_path
from shoal.vision.kinds.arrow_arrays import all_rounded
from shoal.vision.kinds.base import rounded
from shoal.vision.records import Result
from tests.support.containers import listed, write_folder, write_tar, write_zip
from tests.support.records import classifier, ranked

FILES = [InputFile(b"%d.jpg" % number, b"stamp") for number in range(30)]
RESULTS = [Result(None, b"row %d" % number * number) for number in range(30)]


def write_rows(path):
    with closing(RowFileWriter(path, "key", is_finished=True)) as writer:
        for start in 0, 10, 20:
            page = InputPage(b"/", tuple(FILES[start : start + 10]))
            writer.add(encode_page(page), RESULTS[start : start + 10])
    return path


def found_in(path, files, key="key"):
    with closing(RowFile(path)) as file:
        earlier = EarlierRows([file], key, None)
        rows = earlier.by_stamp(files, b"/").tolist()
        results = iter(earlier.results([row for row in rows if row >= 0]))
        return [next(results) if row >= 0 else None for row in rows]


@given(st.lists(st.integers(0, 29), min_size=1))
def test_rows_are_found_in_any_order(tmp_path_factory, numbers):
    path = write_rows(tmp_path_factory.getbasetemp() / "any-order.rows")
    assert found_in(path, [FILES[n] for n in numbers]) == [RESULTS[n] for n in numbers]


def test_a_row_needs_the_same_name_stamp_and_settings(tmp_path):
    path = write_rows(tmp_path / "a.rows")
    files = [InputFile(b"/3.jpg", b"stamp"), InputFile(b"3.jpg", b"new"), InputFile(b"x", b"stamp")]
    assert found_in(path, files) == [RESULTS[3], None, None]
    assert found_in(path, FILES, "other") == [None] * 30


def test_a_damaged_row_file_loses_rows_but_never_gives_wrong_ones(tmp_path):
    whole = write_rows(path := tmp_path / "a.rows").read_bytes()
    for position in range(30, len(whole), 23):
        for content in whole[:position], whole[:position] + b"\xaa" + whole[position + 1 :]:
            path.write_bytes(content)
            assert all(a in (None, b) for a, b in zip(found_in(path, FILES), RESULTS, strict=True))
    path.write_bytes(whole[:-1] + b"?")
    assert found_in(path, FILES) == RESULTS[:20] + [None] * 10
    path.write_bytes(whole.replace(b"shoal-rows 1", b"shoal-rows 2"))
    with pytest.raises(UnreadableFormat):
        RowFile(path)


class CountingReader(ContentReader):
    opened = 0

    def open(self, file, base=b""):
        self.opened += 1
        return super().open(file, base)


def originals(files, reader=None):
    with closing(DuplicateFinder(reader or ContentReader())) as finder:
        return [finder.original_of(index, file)[0] for index, file in enumerate(files)]


# Some differ only in size, some only in the middle, and some only at an end.
CONTENTS = [
    start + bytes(size) + middle + bytes(size)
    for start in (b"a", b"b")
    for middle in (b"c", b"d")
    for size in (1, 5000)
]


@given(
    st.lists(st.tuples(st.sampled_from(CONTENTS), st.sampled_from("fztm")), max_size=12, min_size=1)
)
def test_duplicates_are_exactly_the_inputs_with_an_earlier_ones_bytes(tmp_path_factory, inputs):
    folder, arguments = tmp_path_factory.mktemp("duplicates"), []
    for number, (content, form) in enumerate(inputs):
        member = {"x.png": content}
        writers = {"f": ("", write_folder), "z": (".zip", write_zip), "t": (".tar.gz", write_tar)}
        suffix, write = writers.get(form, ("", lambda _, member: member["x.png"]))
        arguments.append(write(folder / f"{number}{suffix}", member))
    all_contents = [content for content, _ in inputs]
    firsts = [all_contents.index(content) for content in all_contents]
    assert originals(listed(*arguments)) == [None if f == i else f for i, f in enumerate(firsts)]


def test_files_of_different_sizes_are_not_read(tmp_path):
    write_folder(tmp_path, {f"{size}.png": bytes(size) for size in range(50)})
    assert originals(listed(tmp_path), reader := CountingReader()) == [None] * 50
    assert reader.opened == 0


def test_a_duplicate_does_not_get_the_row_of_an_original_that_has_changed():
    duplicate = InputFile(b"b.jpg", b"", digest=b"listed")
    assert not checked_result(duplicate, Result(digest=b"listed")).error
    assert "has changed" in checked_result(duplicate, Result(digest=b"edited")).error


@pytest.mark.parametrize(
    "source, may_use",
    [
        ("def f(image): ...", False),
        ("def f(image, content): path = 1", False),
        ("class f:\n def __call__(self, image): ...", False),
        ("def f(image, path): ...", True),
        ("def f(image, *, path=None): ...", True),
        ("class f:\n def __call__(self, image, path): ...", True),
        ("class f(Base): ...", True),
        ("@wrap\ndef f(image): ...", True),
        ("def f(image): ...\nf = wrap(f)", True),
        ("def f(image): ...\nfrom other import *", True),
        ("from other import f", True),
    ],
)
def test_a_function_is_taken_to_use_the_path_unless_it_plainly_does_not(source, may_use):
    assert source_may_use_path(source.encode(), "f") == may_use
    if "wrap" not in source and "import" not in source and "Base" not in source:
        exec(source, names := {})
        assert callable_may_use_path(names["f"]) == may_use


def digest(number):
    return bytes([number]) * 32


def restored(table):
    copy = JobTable()
    for entry in table.save():
        copy.apply(unpack(pack(entry)))
    return copy


@given(st.randoms(use_true_random=True))
def test_every_input_gets_the_row_of_its_content_whatever_fails_or_is_restored(random):
    table = JobTable()
    table.apply(JobSubmitted(JobSpec("job", "classify", b"", (), is_open=True)))
    # Each block of rows is a list of the contents that its rows are for.
    contents, blocks, computed, backlog = [], [], [], None
    while (job := table.jobs["job"]).state != "done" or job.failed:
        backlog = backlog if backlog and backlog.job is job else Backlog(job)
        backlog.sync()
        if job.is_open and random.random() < 0.3:
            first, added = len(contents), [random.randrange(-2, 8) for _ in range(6)]
            contents += added
            new = [*enumerate(added, first)]
            blocks.append([content for content in added if content < 0])
            shortcuts = Shortcuts(
                digest(len(blocks) - 1),
                tuple((index, 1) for index, content in new if content < 0),
                tuple((i, contents.index(c)) for i, c in new if c >= 0 and contents.index(c) < i),
            )
            page = (Page(digest(255), 6),)
            entry = PagesAdded("job", len(job.pages), page, len(contents) == 24, shortcuts)
            table.apply(entry), table.apply(entry)
        elif random.random() < 0.1:
            table = restored(table)
        elif job.failed and random.random() < 0.3:
            table.apply(JobRetried("job", job.attempt + 1))
            backlog = None
        elif batch := backlog.take("node", 3, 0):
            failed = tuple(index for index in batch.span if random.random() < 0.1)
            blocks.append([None if i in failed else contents[i] for i in batch.span])
            computed += blocks[-1]
            rows = JobRows("job", job.attempt, (RowRange(batch.first, batch.count, 0, failed),))
            table.apply(BlockCommitted(digest(len(blocks) - 1), (rows,)))
        else:
            assert job.is_open or job.state == "done"
    segments = job.segments(range(24), 100)
    assert [c for s in segments for c in blocks[s.digest[0]][s.offset :][: s.count]] == contents
    assert job.resumed == sum(content < 0 for content in contents)
    assert job.resumed + job.shared + len(computed) - computed.count(None) == 24
    if None not in computed:
        assert sorted(computed) == sorted({content for content in contents if content >= 0})


def test_scores_are_rounded_alike_one_at_a_time_and_all_at_once():
    bits = np.random.default_rng(0).integers(0, 0x7F800000, 100_000, np.uint32).view(np.float32)
    usual = np.random.default_rng(0).random(100_000, np.float32)
    edges = np.float32([0, 1, 0.1, 0.001, 0.99999994, 0.5**11, 0.5**24, 1234567.5])
    scores = np.concatenate([bits, -usual, usual**8, edges]).astype(float)
    assert all_rounded(scores).tolist() == [rounded(score) for score in scores.tolist()]


def test_parquet_is_the_same_by_columns_as_by_rows(tmp_path):
    kind, embedding = classifier(["cat", "dog"]), np.float32([1, 0.1]).tobytes()
    results = [ranked((1, 0), (0.7, 0.3), embedding), Result("bad"), ranked((), (), embedding)] * 2
    paths = [b"a.jpg", b"b.jpg", b"", b"latin\xe9.jpg", "é.jpg".encode(), b""]
    files = [InputFile(path, b"") for path in paths]

    def blocks():
        parts = (RowBlock(range(n, n + 3), files[n : n + 3], results[n : n + 3]) for n in (0, 3))
        return RowBlocks(parts, kind, kind.columns(), b"")

    fast, slow = RowCounts(), RowCounts()
    Output(tmp_path / "fast.parquet").write_blocks(blocks(), fast)
    Output(tmp_path / "slow.parquet").write(map(slow.add, blocks().rows()), kind.columns())
    tables = [pyarrow.parquet.read_table(tmp_path / f"{n}.parquet") for n in ("fast", "slow")]
    assert tables[0].equals(tables[1]) and vars(fast) == vars(slow) and fast.failed == 2


def test_a_function_with_a_set_has_the_same_digest_in_every_process():
    program = (
        "from shoal.vision.functions.gathering import gather_callable\n"
        "NAMES = {*'abcdefgh', %r}\n"
        "print(gather_callable(lambda image: image.mode in {'L', 'P', 'RGB'} and NAMES).digest)"
    )
    first, second, other = (
        subprocess.check_output(
            [sys.executable, "-c", program % name], env={"PYTHONHASHSEED": seed}
        )
        for name, seed in (("x", "1"), ("x", "2"), ("y", "1"))
    )
    assert first == second != other


def test_a_large_id_beside_a_null_is_not_rounded_for_pandas():
    assert data_frame_of(pyarrow.table({"id": [2**60 + 1, None]}))["id"][0] == 2**60 + 1
