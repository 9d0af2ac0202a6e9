"""Deciding which inputs can have an earlier row.

The same name and stamp are enough. Failing that, an input that is as large as one with a row is
read and hashed, so that a file which was moved, restored or mounted again keeps its row.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from shoal.actors.inference.formats import InferenceConfig, InputFile
from shoal.client.inputs.content import ContentReader, is_handed_over, known_digest
from shoal.vision.containers.members import HAS_CHANGED
from shoal.vision.functions.file_stamps import StampChecker
from shoal.vision.images.inputs import BadImage, is_url
from shoal.vision.kinds.function import ReturnedValue
from shoal.vision.records import Result

if TYPE_CHECKING:
    from .earlier import EarlierRows

# In place of the number of an earlier row.
TO_COMPUTE = -1
# How many files are read at once. More would only make a hard disk seek.
LOCAL_READERS, URL_READERS = 4, 16

# Says whether an earlier row still holds, by what lies outside its input, such as its picture.
RowCheck = Callable[[InputFile, Result], bool]


def settings_key(settings: InferenceConfig, labels: Sequence[str]) -> str:
    """Return a hash of everything that decides a row, apart from its input."""
    return hashlib.sha256(msgspec.msgpack.encode([settings.reuse_key(), labels])).hexdigest()[:24]


def row_context(makes_pictures: bool, uses_path: bool) -> Callable[[InputFile], Any] | None:
    """Return what a row depends on besides its input's content, if there is anything."""
    if makes_pictures:
        return lambda file: file.target
    return (lambda file: file.row_path) if uses_path else None


def unchanged_files_check(note: Callable[[str], None]) -> RowCheck:
    """Return the check of a function's rows: the files that it read must be as they were."""
    checker, has_noted = StampChecker(), False

    def check(_: InputFile, result: Result) -> bool:
        nonlocal has_noted
        stamps = msgspec.msgpack.decode(result.payload, type=ReturnedValue).file_stamps
        if (path := checker.first_changed(stamps)) and not has_noted:
            has_noted = True
            note(
                "Rows are computed again where a file that the function read has changed, "
                f"such as {os.fsdecode(path)}."
            )
        return path is None

    return check


def checked_result(file: InputFile, result: Result) -> Result:
    """Make an error of a result that was computed from other content than the client had hashed.

    A duplicate would otherwise get the row of what its original was changed to.
    """
    if file.digest and result.digest and file.digest != result.digest:
        return Result(f"{HAS_CHANGED}, or a copy of it has")
    return result


class ReusePlanner:
    def __init__(
        self, earlier: "EarlierRows | None", reader: ContentReader, check: RowCheck | None
    ) -> None:
        self.earlier, self._reader, self._check = earlier, reader, check
        self._base = os.getcwdb()
        # Of the inputs that have been passed to `plan`: "resumed", "new", "changed" and "retried".
        self.counts: Counter[str] = Counter()

    def plan(self, files: Sequence[InputFile]) -> tuple[list[int], Iterator[tuple[int, InputFile]]]:
        """Return each input's earlier row or `TO_COMPUTE`, and the inputs to compute by position.

        The list is final only once the iterator has ended. Inputs that the client hands over come
        with their content, which is why they come one at a time.
        """
        rows = [TO_COMPUTE] * len(files)
        if self.earlier:
            rows = self.earlier.by_stamp(files, self._base).tolist()
        if self._check and self.earlier:
            found = [place for place, row in enumerate(rows) if row != TO_COMPUTE]
            results = self.earlier.results([rows[place] for place in found]) if found else []
            for place, result in zip(found, results, strict=True):
                if not self._check(files[place], result):
                    rows[place] = TO_COMPUTE
        return rows, self._by_content(files, rows)

    def _by_content(
        self, files: Sequence[InputFile], rows: list[int]
    ) -> Iterator[tuple[int, InputFile]]:
        places = [place for place, row in enumerate(rows) if row == TO_COMPUTE]
        unknown = [files[place] for place in places]
        self.counts["resumed"] += len(files) - len(places)
        reasons = self.earlier.reasons(unknown, self._base) if self.earlier else None
        for index, (place, file) in enumerate(zip(places, self._hashed(unknown), strict=True)):
            if is_handed_over(file):
                file = self._reader.loaded(file)
            if self.earlier and not file.error and (digest := known_digest(file)):
                rows[place] = self._if_it_holds(file, self.earlier.by_content(file, digest))
            if rows[place] == TO_COMPUTE:
                self.counts[reasons[index] if reasons else "new"] += 1
                yield place, file
            else:
                self.counts["resumed"] += 1

    def _hashed(self, files: list[InputFile]) -> Iterator[InputFile]:
        """Give digests to the inputs for which one might find a row."""
        is_wanted = [self._is_worth_hashing(file) for file in files]
        if not any(is_wanted):
            yield from files
            return
        pool = ThreadPoolExecutor(URL_READERS if is_url(files[0].path) else LOCAL_READERS, "hash")
        try:
            wanted = [file for file, wants in zip(files, is_wanted, strict=True) if wants]
            # The members of one stored archive share a cursor, so they must be read in order.
            in_order = any(file.blob for file in wanted)
            hashed = (map if in_order else pool.map)(self._with_digest, wanted)
            for file, wants in zip(files, is_wanted, strict=True):
                yield next(hashed) if wants else file
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _is_worth_hashing(self, file: InputFile) -> bool:
        if not self.earlier or file.error or known_digest(file) or is_handed_over(file):
            return False
        return self.earlier.may_have_content(file, self._base)

    def _with_digest(self, file: InputFile) -> InputFile:
        try:
            return replace(file, digest=self._reader.digest(file))
        except BadImage:
            return file  # a worker finds out whether the file or its drive is at fault

    def _if_it_holds(self, file: InputFile, row: int) -> int:
        if row == TO_COMPUTE or not (self._check and self.earlier):
            return row
        return row if self._check(file, self.earlier.results([row])[0]) else TO_COMPUTE
