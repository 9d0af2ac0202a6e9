"""`FILE.shoal/`, which keeps FILE's rows, so that the next run computes only what is new."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shoal.actors.deployment.folders import DataFolder
from shoal.bus.atomic_files import FORMAT_FILE, claim_folder, publish, write_whole
from shoal.client.errors import ShoalError
from shoal.client.scratch import scratch_folder

FORMAT = 2
KIND = "Shoal run folder"
LOCK_FILE = "lock"
RECORD_FILE = "run.json"
FINISHED_ROWS = "finished.rows"


@dataclass
class RunFolder:
    path: Path
    # Whether it may hold rows that a later run would want.
    worth_keeping: bool
    is_temporary: bool = False

    @property
    def node_data(self) -> Path:
        return self.path / "node"

    @property
    def draft(self) -> Path:
        """Where the output is written first.

        It is beside the output, so that a rename can put it in place.
        """
        return self.path / "output.partial"

    @property
    def rows_draft(self) -> Path:
        return self.path / "rows.partial"

    @property
    def member_cache(self) -> Path:
        return self.path / "members.sqlite"

    @property
    def calibration(self) -> Path:
        """The sample on which int8 was calibrated."""
        return self.path / "calibration"

    def row_files(self) -> list[Path]:
        return sorted(self.path.glob("*.rows"))

    def keep_unfinished_rows(self, job: str) -> None:
        publish(self.rows_draft, self.path / f"unfinished-{job}.rows")

    def keep_finished_rows(self, record: bytes) -> None:
        """Make the draft of the rows all that is kept. The node must have stopped."""
        publish(self.rows_draft, self.path / FINISHED_ROWS)
        self.write(self.path / RECORD_FILE, record)
        for path in self.row_files():
            if path.name != FINISHED_ROWS:
                path.unlink()
        DataFolder(self.node_data).erase()

    def write(self, path: Path, content: bytes) -> None:
        write_whole(path, content, path.with_suffix(".partial"))

    def forget_rows(self) -> None:
        DataFolder(self.node_data).erase()
        for path in self.row_files():
            path.unlink()

    def forget_listings(self) -> None:
        for path in self.path.glob(f"{self.member_cache.name}*"):
            path.unlink()

    def remove(self) -> None:
        """Remove the folder, in an order that leaves it usable if this is cut short."""
        self.forget_rows()
        self.forget_listings()
        others = *self.path.glob("*.partial"), self.calibration
        for file in (*others, self.path / FORMAT_FILE, self.path / LOCK_FILE):
            file.unlink(missing_ok=True)
        with suppress(OSError):  # the next run has moved in
            self.path.rmdir()


def state_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.shoal")


@contextmanager
def run_folder(output: Path | None) -> Iterator[RunFolder]:
    """Lock the output's `FILE.shoal/` for this run. Without an output, use a temporary folder."""
    if output is None:
        with scratch_folder() as temporary:
            yield RunFolder(temporary, worth_keeping=False, is_temporary=True)
        return
    path = state_path(output)
    with ExitStack() as holding:
        try:
            folder = _lock(path, holding)
        except BlockingIOError:
            raise ShoalError(
                f"another run is writing {output}. Wait for it, or choose another output."
            ) from None
        except OSError as error:
            raise ShoalError(f"cannot write {output}: {path}: {error.strerror}") from error
        try:
            yield folder
        finally:
            if not folder.worth_keeping:
                folder.remove()


def _lock(path: Path, holding: ExitStack) -> RunFolder:
    path.mkdir(exist_ok=True)
    names = set(os.listdir(path))
    if FORMAT_FILE not in names and names - {LOCK_FILE, f"{FORMAT_FILE}.partial"}:
        raise ShoalError(f"{path} is in the way, and is not Shoal's. Move it or remove it.")
    # The kernel lets go of the lock when this process ends, however it ends.
    lock = holding.enter_context((path / LOCK_FILE).open("a"))
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if os.fstat(lock.fileno()).st_nlink == 0:
        return _lock(path, holding)  # its last holder finished and removed it just now
    is_resumed = (path / FORMAT_FILE).exists()
    claim_folder(path, KIND, FORMAT)
    folder, mark = RunFolder(path, worth_keeping=is_resumed), f"{KIND} {FORMAT}\n".encode()
    if (path / FORMAT_FILE).read_bytes() != mark:  # a folder of format 1 is valid as format 2
        folder.write(path / FORMAT_FILE, mark)
    return folder
