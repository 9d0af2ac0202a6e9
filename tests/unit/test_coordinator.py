from hypothesis import given
from hypothesis import strategies as st

from shoal.actors.coordinator.dispatch import BATCHES_PER_SLOT, Dispatch
from shoal.actors.coordinator.jobs import (
    JobRetried,
    JobStopped,
    JobSubmitted,
    JobTable,
    RowsCommitted,
)
from shoal.actors.coordinator.messages import JobSpec, Page
from shoal.actors.coordinator.ranges import RangeSet
from shoal.bus import pack, unpack

TOTAL = 60
spans = st.builds(range, st.integers(0, TOTAL), st.integers(0, TOTAL))


def table_of(*page_sizes, batch_size=None):
    table = JobTable()
    pages = tuple(Page(bytes([number]) * 32, size) for number, size in enumerate(page_sizes))
    table.apply(JobSubmitted(JobSpec("job", "kind", b"", pages, batch_size)))
    return table


def commit(table, span, digest=b"", failed=()):
    table.apply(RowsCommitted("job", span.start, len(span), digest, tuple(failed)))


def span_of(batch):
    return range(batch.first, batch.first + batch.count)


@given(st.lists(spans), spans)
def test_a_range_set_acts_as_a_set(removals, query):
    ranges, model = RangeSet(range(TOTAL)), set(range(TOTAL))
    for span in removals:
        assert [i for part in ranges.remove(span) for i in part] == sorted(model & {*span})
        model -= {*span}
    assert [i for part in ranges for i in part] == sorted(model) and ranges.size == len(model)
    assert [i for part in ranges.within(query) for i in part] == sorted(model & {*query})
    assert all(ranges) and all(ranges.within(query))


@given(st.lists(st.tuples(spans, st.sets(st.integers(0, TOTAL)))))
def test_the_first_commit_for_an_index_wins(commits):
    table, winners = table_of(TOTAL), {}
    for number, (span, failed) in enumerate(commits):
        commit(table, span, number, failed & {*span})
        for offset, index in enumerate(span):
            winners.setdefault(index, (number, offset, index in failed))
    job = table.jobs["job"]
    rows = [
        (segment.first + at, (segment.digest, segment.offset + at))
        for segment in job.segments(0, 1000)
        for at in range(segment.count)
    ]
    assert rows == [(index, winners[index][:2]) for index in sorted(winners)]
    assert (job.done, job.failed) == (len(winners), sum(row[2] for row in winners.values()))


@given(st.lists(st.integers(1, 30), min_size=2, max_size=4), st.randoms(use_true_random=False))
def test_no_index_is_assigned_twice_and_no_slot_lacks_work(page_sizes, random):
    table = table_of(*page_sizes, batch_size=random.choice([None, 1, 8]))
    job, dispatch = table.jobs["job"], Dispatch(table)
    dispatch.offer("a", 1, ())
    dispatch.offer("b", 2, ())
    while job.state == "running":
        dispatch.plan()
        batches = [batch for node in dispatch.nodes.values() for batch in node.batches]
        assigned = [index for batch in batches for index in span_of(batch)]
        assert len(assigned) == len(set(assigned))
        missing = {index for span in job.missing for index in span}
        assert len(batches) == 3 * BATCHES_PER_SLOT or missing <= set(assigned)
        for batch in batches:
            assert batch.first == sum(page_sizes[: batch.page[0]]) + batch.offset
            assert batch.offset + batch.count <= page_sizes[batch.page[0]]
        stray = random.randrange(job.total)
        commit(table, random.choice([span_of(random.choice(batches)), range(stray, stray + 1)]))
    dispatch.plan()
    assert not any(node.batches for node in dispatch.nodes.values())


@given(st.sets(st.integers(0, TOTAL - 1)))
def test_a_retry_redoes_the_failed_rows_and_no_others(failed):
    table = table_of(TOTAL)
    job, dispatch, redone = table.jobs["job"], Dispatch(table), []
    dispatch.offer("a", 1, ())
    dispatch.plan()
    commit(table, range(TOTAL), b"old", failed)
    table.apply(JobRetried("job", 1))
    assert (job.done, job.failed) == (TOTAL - len(failed), 0)
    while dispatch.plan() and (batches := dispatch.nodes["a"].batches):
        assert batches[0].attempt == 1
        redone += span_of(batches[0])
        commit(table, span_of(batches[0]), b"new", span_of(batches[0]))
    table.apply(JobRetried("job", 1))
    assert redone == sorted(failed) and (job.state, job.failed) == ("done", len(failed))
    assert all(s.offset == s.first for s in job.segments(0, TOTAL) if s.digest == b"old")


@given(st.lists(st.tuples(spans, st.sets(st.integers(0, TOTAL)))), st.booleans())
def test_a_table_restored_from_its_snapshot_goes_on_like_the_original(commits, is_stopped):
    table, restored = table_of(TOTAL), JobTable()
    for number, (span, failed) in enumerate(commits):
        commit(table, span, bytes([number]) * 32, failed & {*span})
    if is_stopped:
        table.apply(JobStopped("job", "why"))
    for entry in table.save():
        restored.apply(unpack(pack(entry)))
    for entry in (JobRetried("job", 1), JobRetried("job", 2)):
        one, other = (
            (job.state, job.failed, job.attempt, [*job.missing], job.segments(0, TOTAL))
            for job in (table.jobs["job"], restored.jobs["job"])
        )
        assert one == other
        table.apply(entry)
        restored.apply(entry)


def test_batches_follow_the_measured_cost_and_shrink_at_the_end():
    table = table_of(1000)
    dispatch, sizes = Dispatch(table), []
    dispatch.offer("a", 1, ())
    dispatch.measure("job", count=4, seconds=0.125)
    while dispatch.plan() and (batches := dispatch.nodes["a"].batches):
        sizes.append(batches[0].count)
        commit(table, span_of(batches[0]))
    assert sizes[0] == 32 and sizes[-2] == 4 and sizes == sorted(sizes, reverse=True)


def test_a_new_coordinator_leaves_a_node_the_batches_that_it_has():
    table = table_of(100)
    old, new = Dispatch(table), Dispatch(table)
    old.offer("a", 1, ())
    old.plan()
    new.offer("a", 1, tuple(old.nodes["a"].batches))
    new.offer("b", 1, ())
    assert new.plan() == ["b"]
    assert new.nodes["b"].batches[0].first == span_of(old.nodes["a"].batches[-1]).stop


def test_a_stopped_job_loses_its_batches_and_keeps_its_rows():
    table = table_of(100)
    dispatch = Dispatch(table)
    dispatch.offer("a", 1, ())
    commit(table, range(10))
    dispatch.plan()
    table.apply(JobStopped("job", None))
    assert dispatch.plan() == ["a"] and dispatch.nodes["a"].batches == []
    table.apply(JobSubmitted(table.jobs["job"].spec))
    dispatch.plan()
    assert dispatch.nodes["a"].batches[0].first == 10
