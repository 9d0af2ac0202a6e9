"""Every record that a release stored keeps its tag, its fields' names and their order."""

import re

import msgspec
import pytest

from shoal.actors.coordinator import entries as coordinator_entries
from shoal.actors.node import READERS
from shoal.actors.replication.catalog import entries as catalog_entries
from shoal.bus import Message, Record, pack, unpack
from shoal.bus.message import MESSAGE_TYPES
from tests.releases.records import FOLDER, lines_of, stored_types


def incompatibilities(released, current):
    """Released lines that are gone, and fields that a released record would now lack."""
    current = set(current)
    released_paths = {line.split(" ")[0] for line in released}
    # A field that took one of a few words may come to take any text.
    widened = {
        line for line in released if re.sub(r"may be '.*'$", "may be any str", line) in current
    }
    gone = sorted(set(released) - set(current) - widened)
    newly_required = [
        line
        for line in sorted(set(current) - set(released))
        if line.partition(" is required in ")[2] in released_paths
    ]
    return gone + newly_required


@pytest.mark.parametrize("file", sorted(path.name for path in FOLDER.glob("*-records.txt")))
def test_released_records_can_still_be_read(file):
    released = (FOLDER / file).read_text().splitlines()
    assert len(released) > 1000
    assert incompatibilities(released, lines_of(stored_types())) == []


@pytest.mark.parametrize("module", [coordinator_entries, catalog_entries])
def test_no_log_entry_is_left_out_of_the_list_of_stored_records(module):
    own = {tag for tag, kind in MESSAGE_TYPES.items() if kind.__module__ == module.__name__}
    assert own and own <= stored_types().keys()


def pair(*fields):
    return lines_of({"pair": msgspec.defstruct("Pair", fields, bases=(Record,), array_like=True)})


@pytest.mark.parametrize(
    "fields",
    [
        [("right", int), ("left", int)],
        [("first", int), ("right", int)],
        [("left", str), ("right", int)],
        [("left", int)],
        [("left", int), ("right", int), ("third", int)],
    ],
)
def test_a_change_that_would_misread_stored_data_is_noticed(fields):
    assert incompatibilities(pair(("left", int), ("right", int)), pair(*fields))


def test_a_field_may_be_added_at_the_end_with_a_default():
    released = pair(("left", int))
    assert incompatibilities(released, pair(("left", int), ("right", int, 0))) == []


def test_snapshots_keep_the_names_under_which_their_chunks_are_filed():
    assert {"settings", "coordinator", "registrar", "registry", "harbourmaster"} <= set(READERS)


class RenamedMessage(Message, frozen=True):
    TAG = "MessageAsFirstNamed"
    text: str


class DerivedMessage(RenamedMessage, frozen=True):
    pass


def test_a_renamed_message_is_stored_under_its_tag():
    packed = pack(RenamedMessage("a"))
    assert msgspec.msgpack.decode(packed) == ["MessageAsFirstNamed", {"text": "a"}]
    assert unpack(packed) == RenamedMessage("a")
    assert unpack(pack(DerivedMessage("a"))) == DerivedMessage("a")
