"""The table of settings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.actors.settings.messages import SettingChanged
from shoal.actors.settings.table import MAX_NOTES, SettingTable
from shoal.bus import Refused


def table_of(entries):
    table = SettingTable()
    for entry in entries:
        table.apply(entry)
    return table


@given(
    st.lists(st.tuples(st.sampled_from(["note.a", "note.b"]), st.none() | st.text(max_size=3))),
    st.integers(0, 10),
)
def test_neither_a_snapshot_nor_late_repeats_change_the_outcome(writes, cut):
    changes = [SettingChanged(key, value, token) for token, (key, value) in enumerate(writes)]
    table = table_of([*table_of(changes[:cut]).save(), *changes, *reversed(changes)])
    expected = {key: value for key, value in dict(writes).items() if value is not None}
    assert table.values == SettingTable().values | expected


def test_a_full_table_refuses_a_new_note_and_takes_other_changes():
    table = table_of(SettingChanged(f"note.{n}", "", n) for n in range(MAX_NOTES))
    with pytest.raises(Refused, match="remove a note first"):
        table.check(SettingChanged("note.more", "", -1))
    for change in (SettingChanged("note.0", "new", -2), SettingChanged("collect", "false", -3)):
        table.check(change)
        table.apply(change)
        assert table.values[change.key] == change.value


@pytest.mark.parametrize("value", ["0", "0.0", "-1", "nan", "inf", "1e9", "fast", ""])
def test_the_rate_of_repair_is_a_number_above_zero(value):
    SettingTable().check(SettingChanged("repair_mb_per_s", "0.5", 1))
    with pytest.raises(Refused, match="a number above 0"):
        SettingTable().check(SettingChanged("repair_mb_per_s", value, 1))


@pytest.mark.parametrize("value", ["0", "8", "10", "-1", "2.0", "02", " 2", "2\n", "٢", "all", ""])
def test_replicas_are_a_whole_number_from_one_to_seven(value):
    for sound in ("1", "7", None):
        SettingTable().check(SettingChanged("replicas", sound, 1))
    with pytest.raises(Refused, match="a whole number from 1 to 7"):
        SettingTable().check(SettingChanged("replicas", value, 1))


def test_a_value_that_is_not_text_is_refused_with_what_to_write():
    with pytest.raises(Refused, match="is a str, so write '3'"):
        SettingTable().check(SettingChanged("replicas", 3, 1))
