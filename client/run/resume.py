"""Taking the rows out of the node of a run that was interrupted.

They go to a row file, beside that of the last finished run. So every run starts a new node, and
finds its earlier rows in one way.
"""

import os
from collections import Counter
from contextlib import closing

from msgspec.structs import replace

from shoal.actors.coordinator.messages.jobs import COORDINATOR, JobStatus, ListJobs
from shoal.actors.deployment.folders import DataFolder
from shoal.actors.inference.formats import InputPage, encode_page
from shoal.client.reuse.planner import checked_result
from shoal.client.reuse.row_file import RowFileWriter
from shoal.client.transport.embedded import EmbeddedNode, embedded_node
from shoal.vision.records import Result

from .embedded_job import pages_with_results
from .run_folder import RunFolder

# Of the inputs without a row, this many in each folder are kept, to notice if the folder goes.
KEPT_FOR_EACH_FOLDER = 2


def save_unfinished_rows(folder: RunFolder) -> None:
    """Move an interrupted run's rows from its node to a row file. Raises `OSError`.

    If this is cut short, the next call does it again.
    """
    if not folder.node_data.exists():
        return
    with embedded_node(folder.node_data) as node:
        for job in _jobs(node):
            # A job's id is the key of its settings, a hyphen, and more.
            key = job.id.partition("-")[0]
            with closing(RowFileWriter(folder.rows_draft, key, is_finished=False)) as writer:
                for page, results in pages_with_results(node, job.id):
                    _add(writer, page, results)
            folder.keep_unfinished_rows(job.id)
    DataFolder(folder.node_data).erase()


def _jobs(node: EmbeddedNode) -> list[JobStatus]:
    jobs: list[JobStatus] = []
    while some := node.ask(COORDINATOR, ListJobs(len(jobs))).jobs:
        jobs += some
    return [job for job in jobs if job.state != "cancelled"]


def _add(writer: RowFileWriter, page: InputPage, results: list[Result | None]) -> None:
    files, kept, without_rows = [], [], Counter[bytes]()
    for file, result in zip(page.files, results, strict=True):
        without_rows[folder := os.path.dirname(file.path)] += result is None
        if result or without_rows[folder] <= KEPT_FOR_EACH_FOLDER:
            files.append(replace(file, held=None))
            kept.append(result and checked_result(file, result))
    writer.add(encode_page(replace(page, files=tuple(files))), kept)
