"""Inference records as release 0.1.0 packed them are read in today's shapes."""

import msgpack
import msgspec
import pytest

from shoal.actors.inference.formats import decode_results, encode_results
from shoal.actors.tasks.formats import INFERENCE_STEP, Step
from shoal.bus.atomic_files import UnreadableFormat
from shoal.vision.kinds.base import PictureSize
from shoal.vision.kinds.classify import Ranking
from shoal.vision.records import Result
from tests.support.records import ranking_of


def test_a_block_of_format_1_keeps_its_labels_embeddings_sizes_and_errors():
    rows = [
        [None, [7, 2], [0.75, 0.125], b"\0\0\x80?", None, None],
        ["not an image", [], [], None, None, None],
        [None, [], [], None, [640, 480], None],
    ]
    results = labelled, failed, picture = decode_results(msgpack.packb([1, rows]))
    assert ranking_of(labelled) == Ranking((7, 2), (0.75, 0.125), b"\0\0\x80?")
    assert failed == Result("not an image")
    assert picture == Result(None, msgspec.msgpack.encode(PictureSize(640, 480)))
    assert decode_results(encode_results(results)) == results


def test_a_block_of_a_newer_format_is_refused():
    with pytest.raises(UnreadableFormat):
        decode_results(msgpack.packb([3, []]))


def test_an_inference_step_no_longer_names_a_module():
    stored = msgpack.packb([1, [], "shoal.client.tasks.inferring:run", b"order"])
    assert Step.decode(stored) == Step(function=INFERENCE_STEP, arguments=b"order")
