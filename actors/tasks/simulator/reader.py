"""Reads a trace from a file in Shoal's format or WfFormat, gzipped or not."""

import gzip
import json
import zlib
from pathlib import Path

import msgspec

from . import native, wfformat
from .errors import BadTrace, quoted
from .trace import Trace, resolve

# The limit on a trace after decompression. It holds about a million tasks.
MAX_BYTES = 256 << 20

_GZIP = b"\x1f\x8b"


class _Outline(msgspec.Struct, rename="camel"):
    """The few keys that show which format a file has."""

    format: int = native.FORMAT
    schema_version: str | float = wfformat.VERSION
    workflow: msgspec.Raw = msgspec.Raw()
    root_task: msgspec.Raw = msgspec.Raw()
    tasks: msgspec.Raw = msgspec.Raw()


def read_trace(path: Path) -> Trace:
    try:
        return parse_trace(_contents(path))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadTrace(f"damaged gzip data: {error}") from None


def parse_trace(data: bytes) -> Trace:
    try:
        return resolve(_document(data.decode(json.detect_encoding(data))))
    except msgspec.ValidationError as error:
        raise BadTrace(f"not a valid trace: {str(error)[:300]}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadTrace(f"not JSON: {error}" if data.strip() else "the file is empty") from None
    except RecursionError:
        raise BadTrace("its JSON is nested too deeply") from None


def _contents(path: Path) -> bytes:
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        data = source.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise BadTrace(f"over the limit of {MAX_BYTES >> 20} MiB of JSON")
    return data


def _document(text: str) -> native.Document:
    """Parse either format. Types are lax, since exporters write numbers as text, and 1 as 1.0."""
    outline = msgspec.json.decode(text, type=_Outline, strict=False)
    if outline.workflow:
        version = str(outline.schema_version)
        if version != wfformat.VERSION:
            raise BadTrace(f"WfFormat {quoted(version)}, and only {wfformat.VERSION} can be read")
        return wfformat.translate(msgspec.json.decode(text, type=wfformat.WfInstance, strict=False))
    if outline.format > native.FORMAT:
        raise BadTrace(
            f"format {outline.format}, from a newer Shoal; this one reads up to {native.FORMAT}. "
            "Upgrade Shoal to use it."
        )
    if not outline.root_task and not outline.tasks:
        raise BadTrace("not a trace: it has neither `rootTask` and `tasks`, nor `workflow`")
    return msgspec.json.decode(text, type=native.Document, strict=False)
