"""A model's class names, as a blob."""

import msgspec

from shoal.bus.atomic_files import split_version

FORMAT = 1


def encode_labels(labels: list[str]) -> bytes:
    return msgspec.msgpack.encode([FORMAT, labels])


def decode_labels(blob: bytes) -> list[str]:
    _, labels = split_version(blob, FORMAT, "a list of labels")
    return msgspec.msgpack.decode(labels, type=list[str])
