"""Real and simulated storage keep one contract."""

import sqlite3
from contextlib import closing

import msgspec
import pytest

from shoal.actors.durable import UnreadableFormat
from shoal.actors.election.storage import Entry, SqliteLog
from shoal.actors.inference.blobs import decode_answers, decode_page
from shoal.actors.replication.storage import BlobFolder
from shoal.bus import Fatal
from tests.sim.world import MemoryBlobs, MemoryLog

ENTRIES = [Entry(number, 1, bytes([number]) * 10) for number in range(1, 6)]


@pytest.fixture(params=["real", "simulated"])
def log(request, tmp_path):
    if request.param == "simulated":
        yield MemoryLog()
    else:
        with closing(SqliteLog(tmp_path / "log")) as real:
            yield real


@pytest.fixture(params=["real", "simulated"])
def blobs(request, tmp_path):
    return BlobFolder(tmp_path / "blobs") if request.param == "real" else MemoryBlobs()


def test_a_log_gives_back_what_was_appended(log):
    assert (log.term(), log.last_index(), log.read(0, 100)) == (0, 0, [])
    log.save_term(4)
    log.append(ENTRIES[:2])
    log.append(ENTRIES[2:])
    assert (log.term(), log.last_index(), log.read(0, 100)) == (4, 5, ENTRIES)
    assert log.read(1, 15) == ENTRIES[1:3]
    assert log.read(1, 1) == ENTRIES[1:2]


def test_blobs_come_back_and_may_be_written_twice(blobs):
    for content in (b"", b"rows", b"rows"):
        blobs.write(content.ljust(32), content)
        assert blobs.read(content.ljust(32)) == content
    with pytest.raises(FileNotFoundError):
        blobs.read(bytes(32))


def test_a_failed_append_is_fatal_and_adds_nothing(tmp_path):
    with closing(SqliteLog(tmp_path / "log")) as log:
        log.append(ENTRIES[:1])
        with pytest.raises(Fatal):
            log.append([ENTRIES[1], ENTRIES[0]])
    with closing(SqliteLog(tmp_path / "log")) as reopened:
        assert reopened.read(0, 100) == ENTRIES[:1]


def test_everything_stored_by_a_newer_release_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "log")) as db:
        db.execute("PRAGMA user_version = 2")
    (tmp_path / "format").write_text("Shoal blob folder 2\n")
    newer_blob = msgspec.msgpack.encode([2, "a shape that we do not know"])
    for open_it, what in [
        (SqliteLog, tmp_path / "log"),
        (BlobFolder, tmp_path),
        (decode_page, newer_blob),
        (decode_answers, newer_blob),
    ]:
        with pytest.raises(UnreadableFormat, match="format 2, from a newer Shoal"):
            open_it(what)
