"""Finding single members by their paths, for a list that names them in any order."""

import sqlite3
from collections.abc import Callable, Iterator
from functools import cached_property

import msgspec
from msgspec.structs import replace

from shoal.actors.inference.formats import InputFile
from shoal.client.errors import ShoalError


class MemberIndex:
    """Each container is listed once. Its members are kept in a temporary SQLite file."""

    def __init__(self) -> None:
        self._numbers: dict[InputFile, int] = {}

    def members_of(
        self, container: InputFile, list_members: Callable[[InputFile], Iterator[InputFile]]
    ) -> Callable[[bytes], InputFile | None]:
        """Return a function from the path in a row to that member."""
        is_known = container in self._numbers
        number = self._numbers.setdefault(container, len(self._numbers))
        if not is_known:
            rows = (
                (number, file.row_path, msgspec.msgpack.encode(replace(file, content=None)))
                for file in list_members(container)
            )
            try:
                self._database.executemany("REPLACE INTO members VALUES (?, ?, ?)", rows)
            except sqlite3.Error as error:
                raise ShoalError(f"cannot write a temporary file: {error}") from error

        def find(path: bytes) -> InputFile | None:
            query = "SELECT file FROM members WHERE container = ? AND path = ?"
            found = self._database.execute(query, [number, path]).fetchone()
            return msgspec.msgpack.decode(found[0], type=InputFile) if found else None

        return find

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = sqlite3.connect("")
        database.execute(
            "CREATE TABLE members (container, path, file, PRIMARY KEY (container, path)) "
            "WITHOUT ROWID"
        )
        return database
