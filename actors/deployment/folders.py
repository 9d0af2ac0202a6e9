"""The cluster folder and a node's data folder: what is kept in each, and who may use it.

cluster.toml   the nodes
cluster.key    the cluster's key, which is trusted in full; or a site's or an allocation's
charter        permission to bootstrap a new cluster; it is deleted once that has happened
charter.origin tells the charter that was written here from a copy of it
founded        the public key of a cluster that exists; a charter for it is then ignored
data/NAME/     a node's data, unless the config puts it elsewhere
"""

import fcntl
import os
import re
import shutil
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import platformdirs

from shoal.bus import Endpoints, Refused
from shoal.bus.atomic_files import FORMAT_FILE, claim_folder, require_format, sync, write_whole
from shoal.bus.keys import ClusterKey

from .config import ClusterConfig, parse_config, read_text
from .key_file import encode_key, read_key

CHARTER_FORMAT = DATA_FORMAT = 1
DATA_KIND = "Shoal node folder"
LOG_FILE = "log.sqlite"

_CHARTER = re.compile(r"shoal-charter ([0-9]{1,9}) (.+)")
_FLOCK = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length, pid


class ClusterFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "cluster.toml"
        self.key_file = path / "cluster.key"
        self.charter_file = path / "charter"
        self._charter_origin = path / "charter.origin"
        self._founded_mark = path / "founded"

    def config(self) -> ClusterConfig:
        if not self.config_file.exists():
            raise Refused(
                f"there is no cluster in {self.path}: it has no cluster.toml.\n"
                "Start one with `shoal up`, or name another folder with --cluster."
            )
        return parse_config(read_text(self.config_file), self.config_file)

    def key(self) -> ClusterKey:
        return read_key(self.key_file)

    def make_key(self) -> None:
        self.write_key(ClusterKey.generate())

    def write_key(self, key: ClusterKey) -> None:
        _write(self.key_file, encode_key(key), mode=0o600)

    def write_config(self, text: str) -> None:
        _write(self.config_file, text.encode())

    def founders(self) -> Sequence[str]:
        """The nodes that may bootstrap the cluster. Empty once it exists."""
        try:
            match = _CHARTER.match(self.charter_file.read_text(errors="replace"))
        except FileNotFoundError:
            return ()
        require_format(int(match[1]) if match else 0, CHARTER_FORMAT, self.charter_file)
        return match[2].split() if match and not self._is_founded() else ()

    def is_charter_copied(self) -> bool:
        with suppress(OSError):
            return self._charter_origin.read_bytes() != self._charter_identity()
        return True

    def write_charter(self, founders: Sequence[str]) -> None:
        _write(self.charter_file, f"shoal-charter {CHARTER_FORMAT} {' '.join(founders)}\n".encode())
        _write(self._charter_origin, self._charter_identity())
        self._founded_mark.unlink(missing_ok=True)

    def spend_charter(self) -> None:
        """Record that the cluster exists, so that no charter here, now or later, is used."""
        with suppress(OSError, Refused):  # the folder may not be ours to write
            if not self._is_founded():
                # In place, since all the nodes that share this folder write it at once.
                self._founded_mark.write_text(self.key().public)
        with suppress(OSError):
            self.charter_file.unlink()
            self._charter_origin.unlink(missing_ok=True)
            sync(self.path)

    def remove_cluster_files(self) -> None:
        for file in (self.charter_file, self._charter_origin, self._founded_mark):
            file.unlink(missing_ok=True)
        for file in (self.key_file, self.config_file):
            file.unlink(missing_ok=True)

    def data(self, name: str, config: ClusterConfig) -> "DataFolder":
        own = config.nodes[name].data_dir if name in config.nodes else None
        return DataFolder(self.path / (os.path.expanduser(own) if own else f"data/{name}"))

    def data_folders(self, config: ClusterConfig) -> dict[str, "DataFolder"]:
        """The data folders that exist, by node, including nodes that the config no longer lists."""
        names = [*config.nodes, *sorted(path.name for path in self.path.glob("data/*"))]
        folders = {name: self.data(name, config) for name in names}
        return {name: folder for name, folder in folders.items() if folder.owner() == name}

    def _is_founded(self) -> bool:
        with suppress(OSError, Refused):
            return self._founded_mark.read_text(errors="replace") == self.key().public
        return False

    def _charter_identity(self) -> bytes:
        """The charter's inode and change time, which no copy or backup can preserve."""
        status = self.charter_file.stat()
        return f"{status.st_ino} {status.st_ctime_ns}".encode()


class DataFolder:
    """The folder in which one node keeps its log, its blobs and its log files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log_database = path / LOG_FILE
        self.logs = path / "logs"
        self.staging = path / "staging"
        self.pilots = path / "pilots"
        self.edge_checkpoints = path / "edge-checkpoints"
        self.decode_lock = path / "decode.lock"
        self.log_file = self.logs / "node.log"
        # Present after `node leave`.
        self.retired_mark = path / "left"
        # Why the node last stopped, if it did so by itself.
        self.last_error = path / "last-error"
        self._lock = path / "lock"
        self._name = path / "name"
        self._peers = path / "peers.json"

    @contextmanager
    def held_by(self, name: str) -> Iterator[None]:
        """Lock the folder for the node `name`. The kernel releases the lock if the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        found = set(os.listdir(self.path))
        if FORMAT_FILE not in found and found - {"lock", "lost+found", f"{FORMAT_FILE}.partial"}:
            raise Refused(f"{self.path} is not empty, and is not a node's data folder")
        with self._lock.open("a") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                holder = f"{self.owner() or 'another node'}, pid {self.holder() or 'unknown'}"
                raise Refused(f"the data folder {self.path} is in use by {holder}") from None
            claim_folder(self.path, DATA_KIND, DATA_FORMAT)
            if not self._name.exists():
                _write(self._name, name.encode())
            if self.owner() != name:
                raise Refused(f"the data folder {self.path} is {self.owner()}'s, not {name}'s")
            lock.truncate(0)
            print(socket.gethostname(), end="", file=lock, flush=True)
            yield

    def owner(self) -> str | None:
        with suppress(OSError):
            return self._name.read_text(errors="replace")
        return None

    def holder(self) -> int | None:
        """The pid of the node that holds the folder, if it runs on this machine.

        The node itself must not call this: closing the lock file would release its lock.
        """
        pid, host = self._locker() or (0, "")
        # On a shared file system, the pid may be another machine's.
        return pid if pid > 0 and host == socket.gethostname() else None

    def is_held(self) -> bool:
        return self._locker() is not None

    def peers(self) -> dict[str, Endpoints]:
        """The peers that the node knew when it last ran.

        They are only hints, so damage gives none.
        """
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._peers.read_bytes(), type=dict[str, Endpoints])
        return {}

    def save_peers(self, peers: Mapping[str, Endpoints]) -> None:
        with suppress(OSError):
            _write(self._peers, msgspec.json.encode(peers))

    def has_log(self) -> bool:
        """Whether the folder has any of a log's files, even if the others are lost."""
        return bool(self._log_files())

    def set_log_aside(self) -> Path:
        aside = next(p for n in range(1, 10**6) if not (p := self.path / f"old-log-{n}").exists())
        aside.mkdir()
        for file in self._log_files():
            file.rename(aside / file.name)
        return aside

    def erase(self) -> None:
        """Delete the folder.

        The log goes first, since a log without its blobs would report them lost.
        """
        for file in self._log_files():
            file.unlink()
        shutil.rmtree(self.path, ignore_errors=True)

    def _locker(self) -> tuple[int, str] | None:
        with suppress(OSError), self._lock.open(errors="replace") as lock:
            query = _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0)
            kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(lock, fcntl.F_GETLK, query))
            return None if kind == fcntl.F_UNLCK else (pid, lock.read())
        return None

    def _log_files(self) -> list[Path]:
        # The database comes first. Left without its write-ahead log, it would forget committed
        # entries.
        return sorted(self.path.glob(f"{LOG_FILE}*"))


def _write(path: Path, data: bytes, mode: int = 0o666) -> None:
    draft = path.with_name(f"{path.name}.partial")
    draft.unlink(missing_ok=True)
    draft.touch(mode)
    write_whole(path, data, draft)


def cluster_folder() -> Path:
    return _named_by("SHOAL_CLUSTER") or platformdirs.user_data_path("shoal") / "cluster"


def cache_folder() -> Path:
    return _named_by("SHOAL_CACHE") or platformdirs.user_cache_path("shoal")


def _named_by(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(os.path.expanduser(value)).absolute() if value else None
