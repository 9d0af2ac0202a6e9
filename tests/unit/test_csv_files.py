"""A classifier's rows are written by a faster way, which must give the very same file."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from shoal.actors.inference.formats import InputFile
from shoal.client.outputs import csv_files
from shoal.client.results.rows import RowBlock, RowBlocks, RowCounts
from shoal.vision.records import Result
from tests.support.records import classifier, ranked

TEXT = st.text(' ,"%=-@\t\r\n\x1c\xa0\uff1d./aé', max_size=4)
PATHS = TEXT.map(str.encode) | st.binary(max_size=3).filter(lambda path: b"\0" not in path)
SCORES = st.floats(0, 1, width=32) | st.floats(width=32, allow_nan=False, allow_infinity=False)
RANKINGS = st.lists(st.tuples(st.integers(0, 2), SCORES), max_size=3).map(
    lambda ranks: ranked([c for c, _ in ranks], sorted((s for _, s in ranks), reverse=True))
)
RESULTS = (
    RANKINGS
    | TEXT.filter(bool).map(Result)
    | RANKINGS.map(lambda one: replace(one, is_recomputed=True, assumed_bits=12))
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(TEXT, min_size=3, max_size=3), st.lists(st.tuples(PATHS, RESULTS), max_size=6))
def test_both_ways_write_the_same_bytes_and_count_alike(tmp_path, labels, rows):
    kind, quick, slow = classifier(labels), RowCounts(), RowCounts()
    block = RowBlock(
        range(len(rows)), [InputFile(path, b"") for path, _ in rows], [r for _, r in rows]
    )

    def blocks():
        return RowBlocks(iter([block]), kind, kind.columns(), b"")

    assert csv_files.has_fast_path(blocks())
    csv_files.write_blocks(tmp_path / "quick", blocks(), quick)
    csv_files.write_rows(tmp_path / "slow", map(slow.add, blocks().rows()), kind.columns())
    assert (tmp_path / "quick").read_bytes() == (tmp_path / "slow").read_bytes()
    assert vars(quick) == vars(slow)
