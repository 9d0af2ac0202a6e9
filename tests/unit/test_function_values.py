"""How the values that a user's function returns become JSON and columns."""

import csv
import dataclasses
import datetime
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shoal.client import Row
from shoal.client.outputs.files import Output
from shoal.vision.functions.values import encode_value
from shoal.vision.images.inputs import BadImage
from shoal.vision.kinds.base import OutputColumn
from tests.support.functions import (
    in_own_folder,  # noqa: F401
)


def test_the_values_that_people_return_become_json():
    point = dataclasses.make_dataclass("Point", ["x"])
    value = {
        1: np.float32(0.5),
        "array": np.eye(2, dtype=int),
        "flag": np.True_,
        "missing": float("nan"),
        "when": datetime.date(2020, 1, 2),
        "point": point(np.int64(3)),
        "path": Path("caf\udce9"),
    }
    assert json.loads(encode_value(value)) == {
        "1": 0.5,
        "array": [[1, 0], [0, 1]],
        "flag": True,
        "missing": None,
        "when": "2020-01-02",
        "point": {"x": 3},
        "path": "caf\\udce9",
    }
    with pytest.raises(BadImage, match="cannot be stored"):
        encode_value(object())


def written(values, name):
    rows = (Row(index, "a.jpg", "ok", None, value=value) for index, value in enumerate(values))
    Output(Path(name)).write(rows, [OutputColumn("value", "json")])
    if name.endswith(".csv"):
        with open(name, newline="") as file:
            return list(csv.DictReader(file))
    return pyarrow.parquet.read_table(name).to_pylist()


def test_the_keys_of_every_row_become_columns():
    values = [{"a": 1, "path": "x"}, None, {"a": 2.5, "=b": "=c", "d": [{"e": -1}]}, 7]
    first, _, third, last = written(values, "rows.csv")
    assert list(first)[4:] == ["value", "a", "value.path", "'=b", "d"]
    assert (first["path"], first["value.path"], last["value"]) == ("a.jpg", "x", "7")
    assert (third["'=b"], third["d"]) == ("'=c", '[{"e": -1}]')
    table = written(values, "rows.parquet")
    assert [row["a"] for row in table] == [1.0, None, 2.5, None]
    assert (table[2]["=b"], table[2]["d"], table[3]["value"]) == ("=c", [{"e": -1}], 7)


KEYS = st.sampled_from(["a", "b", "", "index", "value", "value.index"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text("ab=", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


def leaves(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [] if value is None else [value]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(VALUES, min_size=1, max_size=4))
def test_parquet_loses_no_value_whatever_the_types(values):
    for index, (value, row) in enumerate(zip(values, written(values, "rows.parquet"), strict=True)):
        assert (row.pop("index"), row.pop("path"), row.pop("status")) == (index, "a.jpg", "ok")
        cells = leaves(row)
        texts = " ".join(cell for cell in cells if isinstance(cell, str))
        assert all(leaf in cells or json.dumps(leaf) in texts for leaf in leaves(value))
