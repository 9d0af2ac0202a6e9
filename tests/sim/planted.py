"""Bugs that a real implementation might have, to show that the simulator would find them."""

from msgspec.structs import replace

from shoal.actors.access import rules
from shoal.actors.coordinator.batches.backlog import Backlog
from shoal.actors.coordinator.batches.job import InferenceJob
from shoal.actors.coordinator.batches.ranges import RangeSet
from shoal.actors.coordinator.graphs.graph import Graph, TaskPhase
from shoal.actors.coordinator.graphs.ready_queue import ReadyQueue
from shoal.actors.election import rows
from shoal.actors.election.entries import EntryLog
from shoal.actors.election.leader import Leader
from shoal.actors.election.raft import Raft
from shoal.actors.election.wire import RequestVote
from shoal.actors.replication.catalog.namespace import Namespace
from shoal.actors.replication.catalog.state import Catalog
from shoal.actors.replication.messages import StorageNodes
from shoal.actors.settings.table import SettingTable
from tests.sim.machines import MemoryBlobs


def vote_is_not_saved(patch):
    take = Raft.take_write
    patch(
        Raft, "take_write", lambda r: take(r)._replace(hard_state=replace(r.hard_state, vote=None))
    )


def vote_is_sent_before_it_is_saved(patch):
    patch(Raft, "is_hard_state_saved", True)


def commit_is_counted_from_an_older_term(patch):
    patch(Leader, "_may_commit", lambda leader, position: True)


def vote_ignores_the_candidates_log(patch):
    hear = Raft._on_request_vote
    patch(
        Raft,
        "_on_request_vote",
        lambda r, c, now: hear(r, RequestVote(c.header, r.log.last, c.pre_vote), now),
    )


def entry_is_acknowledged_before_it_is_saved(patch):
    extend = EntryLog.extend

    def extend_and_boast(log, entries):
        extend(log, entries)
        log.saved = log.last_index

    patch(EntryLog, "extend", extend_and_boast)


def leader_reads_without_asking_a_majority(patch):
    patch(Leader, "confirmed_round", property(lambda leader: 1 << 60))


def repeated_write_is_applied_again(patch):
    patch(SettingTable, "_remember", lambda table, token: None)


def snapshot_is_empty(patch):
    patch(SettingTable, "save", lambda table: [])


def entry_checksum_is_ignored(patch):
    read = rows.read_entry
    patch(rows, "read_entry", lambda position, row: read(position, rows.with_checksum(row[:-1])))


def chunk_checksum_is_ignored(patch):
    patch(rows, "read_chunk", lambda position, number, row: (row[2], row[3]))


def upload_pins_nothing(patch):
    may_go = Catalog._may_delete

    def ignoring_pins(catalog, digest, replacements):
        pins, catalog.pins = catalog.pins, {}
        try:
            return may_go(catalog, digest, replacements)
        finally:
            catalog.pins = pins

    patch(Catalog, "_may_delete", ignoring_pins)


def marked_copy_is_committed(patch):
    patch(Catalog, "_refusal", lambda *_: None)


def repeated_order_is_carried_out(patch):
    patch(MemoryBlobs, "last_order", property(lambda _: (0, 0), lambda *_: None))


def claims_are_not_counted(patch):
    patch(Namespace, "claim", lambda *_: 0)


def two_copies_always_do(patch):
    patch(StorageNodes, "least", property(lambda roll: 2))


def late_commit_is_kept_too(patch):
    commit = InferenceJob.commit

    def commit_whole(job, digest, run):
        if job.missing.within(run.span):
            job.missing.add(run.span)
        return commit(job, digest, run)

    patch(InferenceJob, "commit", commit_whole)


def unfinished_batch_is_forgotten(patch):
    patch(Backlog, "give_back", lambda *_: 0)


def failed_rows_input_is_freed(patch):
    patch(
        InferenceJob,
        "successes",
        lambda job, item: RangeSet(range(item.first, item.first + item.count)),
    )


def second_run_is_committed_too(patch):
    end = Graph.end

    def end_again(graph, item):
        task = graph.tasks[item.run.task]
        if task.phase is TaskPhase.DONE and item.result.outputs and task.end != item:
            task.end, task.phase, graph.sealed[item.run.task] = item, TaskPhase.SEALED, None
            graph._succeeded -= 1
        end(graph, item)

    patch(Graph, "end", end_again)


def lost_task_is_forgotten(patch):
    patch(ReadyQueue, "give_back", lambda agenda, index: agenda.runs.pop(index))


def copy_of_a_failed_input_waits_for_ever(patch):
    settle = InferenceJob._settle

    def forget_released(job, duplicates):
        settle(job, duplicates)
        job.released.clear()

    patch(InferenceJob, "_settle", forget_released)


def site_may_ask_for_anything(patch):
    patch(rules, "at_a_node", lambda *_: None)


# With the violation that each must end in.
BUGS = {
    vote_is_not_saved: "a crash would forget",
    vote_is_sent_before_it_is_saved: "a crash would forget",
    commit_is_counted_from_an_older_term: "could still be lost",
    vote_ignores_the_candidates_log: "lacks a committed entry",
    entry_is_acknowledged_before_it_is_saved: "could still be lost",
    leader_reads_without_asking_a_majority: "a stale read",
    repeated_write_is_applied_again: "a stale read",
    snapshot_is_empty: "a stale read",
}
STORE_BUGS = {
    upload_pins_nothing: "the catalog lists",
    marked_copy_is_committed: "the catalog lists",
    repeated_order_is_carried_out: "deleted a copy",
    claims_are_not_counted: "a job's blob was collected",
    two_copies_always_do: "committed with too few copies",
}
# What a rotten row leads to depends on which bit it is, so any violation counts.
ROT_BUGS = {
    entry_checksum_is_ignored: "Violation",
    chunk_checksum_is_ignored: "Violation",
}
JOB_BUGS = {
    late_commit_is_kept_too: "does not have exactly one row",
    unfinished_batch_is_forgotten: "still waiting for the jobs",
    failed_rows_input_is_freed: "a failed row's input",
}
UPDATE_BUGS = {copy_of_a_failed_input_waits_for_ever: "still waiting for the jobs"}
SITE_BUGS = {site_may_ask_for_anything: "a site got an answer"}
TASK_BUGS = {
    second_run_is_committed_too: "was committed 2 times",
    lost_task_is_forgotten: "still waiting for the graphs",
}
