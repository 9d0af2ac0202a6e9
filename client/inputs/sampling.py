"""`--sample`: a seeded random sample of the inputs.

Each input gets a rank from a hash of the seed and its name, and the lowest ranks are taken. So when
the collection grows, most of the sample stays the same, and its rows can be reused.
"""

import hashlib
import heapq
from collections.abc import Iterable, Iterator

from .content import without_rereadable_content
from .sources import Rooted


def sampled(inputs: Iterable[Rooted], count: int, seed: int) -> Iterator[Rooted]:
    """Yield `count` of the inputs, in their order."""

    def ranked() -> Iterator[tuple[bytes, int, Rooted]]:
        for index, (root, file) in enumerate(inputs):
            name = b"%s %d" % (file.row_path, file.frame.number) if file.frame else file.row_path
            rank = hashlib.blake2b(b"%d %s" % (seed, name or b"%d" % index), digest_size=8).digest()
            yield rank, index, (root, without_rereadable_content(file))

    chosen = heapq.nsmallest(count, ranked())
    yield from (rooted for _, _, rooted in sorted(chosen, key=lambda item: item[1]))
