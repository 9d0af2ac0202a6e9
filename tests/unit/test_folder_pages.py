"""The pages in the store that list the files of a task's folder."""

import asyncio
import hashlib

import pytest

from shoal.actors.replication.messages import MAX_BATCH_FILES, BlobRef
from shoal.actors.tasks.formats import read_folder, write_folder


@pytest.mark.parametrize("pages, extra", [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (3, 7)])
def test_a_folders_files_come_back_in_order_in_pages_of_bounded_size(pages, extra):
    count = pages * MAX_BATCH_FILES + extra
    files = [(f"out/{n:05}", BlobRef(n.to_bytes(32), n)) for n in range(count)]
    stored = {}

    async def store(page):
        content = page.encode()
        blob = BlobRef(hashlib.sha256(content).digest(), len(content))
        stored[blob] = content
        return blob

    async def fetch(blob):
        return stored[blob]

    async def each():
        for file in files:
            yield file

    async def write_and_read():
        first, size_bytes = await write_folder(each(), store)
        return size_bytes, [page.files async for page in read_folder(first, fetch)]

    size_bytes, read = asyncio.run(write_and_read())
    assert size_bytes == sum(range(count))
    assert [file for page in read for file in page] == files
    assert len(read) == max(1, pages + bool(extra))
    assert max(map(len, read)) <= MAX_BATCH_FILES
