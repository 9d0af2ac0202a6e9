"""Parses `cluster.toml`, which lists the nodes and their addresses.

Errors name the file and key.
"""

import difflib
import ipaddress
import re
import tomllib
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import msgspec
from msgspec import Meta

from shoal.actors.membership.messages import MAX_MEMBERS
from shoal.bus import Endpoints, Record, Refused
from shoal.bus.atomic_files import require_format
from shoal.bus.logs import level_named

FORMAT = 1
MAX_CONFIG_BYTES = 1 << 20
DEFAULT_PORT = 7400
# For messages, for events and for files.
PORTS_PER_NODE = 3
LOOPBACK = "127.0.0.1"
MAX_WORKERS = 1024
REPLACE_AFTER_S = 30.0

# No dots: a node's children are NAME.CHILD on the bus.
NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
NAME_RULE = "a node's name is up to 63 letters, digits, - and _, and begins with a letter or digit"
_ADDRESS = re.compile(r"([a-z0-9_](?:[a-z0-9_.-]{0,251}[a-z0-9])?)(?::([0-9]{1,5}))?")

Workers = Annotated[int, Meta(ge=0, le=MAX_WORKERS)]
WorkerPort = Annotated[int, Meta(ge=1, le=65536 - MAX_WORKERS)]
Folder = Annotated[str, Meta(pattern=r"^[^\x00]{1,1000}$")]
TableT = TypeVar("TableT", bound=Record)


class HostPort(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `HOST` or `HOST:PORT`. Without a port, the port is 0."""
        match = _ADDRESS.fullmatch(text.strip().lower())
        if not match or (match[1].replace(".", "").isdecimal() and not _is_ip(match[1])):
            raise ValueError(f"{text[:80]!r} is not HOST:PORT, with a host name or an IPv4 address")
        if match[2] and not 0 < int(match[2]) <= 65536 - PORTS_PER_NODE:
            raise ValueError(f"the port of {text!r} is not from 1 to {65536 - PORTS_PER_NODE}")
        if match[1] == "0.0.0.0":
            raise ValueError("other nodes cannot dial 0.0.0.0; to listen there, use `bind`")
        return cls(match[1], int(match[2] or 0))

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or (_is_ip(self.host) and self.host.startswith("127."))

    @property
    def default_bind(self) -> str:
        if _is_ip(self.host):
            return self.host
        # On many machines their own name stands for a loopback address, which nobody can dial.
        return LOOPBACK if self.is_loopback else "0.0.0.0"

    @property
    def endpoints(self) -> Endpoints:
        return Endpoints(
            *(f"tcp://{self.host}:{self.port + index}" for index in range(PORTS_PER_NODE))
        )

    def overlaps(self, other: "HostPort") -> bool:
        return self.host == other.host and abs(self.port - other.port) < PORTS_PER_NODE

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class NodeEntry(Record, frozen=True):
    """One `[nodes.NAME]` table."""

    address: str | None = None
    bind: str | None = None
    workers: Workers | None = None
    data_dir: Folder | None = None
    guest: bool = False
    worker_port: WorkerPort | None = None
    # At a federated site: the only folders that trainings may read.
    allow_data: tuple[Folder, ...] = ()
    log_level: str | None = None

    @property
    def place(self) -> HostPort:
        assert self.address
        place = HostPort.parse(self.address)
        return place._replace(port=place.port or DEFAULT_PORT)


class ClusterConfig(Record, frozen=True):
    """The contents of `cluster.toml`."""

    format: Annotated[int, Meta(ge=1)] = FORMAT
    bind: str | None = None
    workers: Workers | None = None
    replace_after_s: Annotated[float, Meta(ge=2, le=10**7)] = REPLACE_AFTER_S
    worker_port: WorkerPort | None = None
    log_level: str = "info"
    nodes: dict[str, NodeEntry] = msgspec.field(default_factory=dict)

    def worker_port_of(self, name: str) -> int | None:
        return (self.nodes[name].worker_port if name in self.nodes else None) or self.worker_port

    def find(self, name: str) -> str | None:
        return next((known for known in self.nodes if known.lower() == name.lower()), None)

    @property
    def places(self) -> dict[str, HostPort]:
        """The addresses of the nodes that others can connect to, by name."""
        return {name: n.place for name, n in self.nodes.items() if n.address and not n.guest}


def read_text(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise Refused(f"{path} is over {max_bytes >> 20} MiB")
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise Refused(f"{path} is not UTF-8; save it as UTF-8") from error


def parse_toml(text: str, path: Path, known_format: int) -> dict[str, Any]:
    """Raises `ValueError`; or `UnreadableFormat`, if the file's `format` is a newer one."""
    table = tomllib.loads(text)
    if isinstance(version := table.get("format"), int):
        require_format(version, known_format, path)
    return table


def parse_config(text: str, path: Path) -> ClusterConfig:
    try:
        table = parse_toml(text, path, FORMAT)
        table = known_keys(table, ClusterConfig, "")
        nodes = table.pop("nodes", {})
        if not isinstance(nodes, dict) or len(nodes) > MAX_MEMBERS:
            raise ValueError(f"nodes: write a [nodes.NAME] table for each of up to {MAX_MEMBERS}")
        entries = {name: _node(name, entry) for name, entry in nodes.items()}
        _check_apart(entries)
        config = convert_table(table, ClusterConfig, "")
        _check_bind(config.bind, "")
        level_named(config.log_level, "log_level")
    except (ValueError, RecursionError) as error:
        raise Refused(f"{path}: {error}") from error
    return msgspec.structs.replace(config, nodes=entries)


def _node(name: str, table: object) -> NodeEntry:
    where = f"nodes.{name[:80]}"
    if not NODE_NAME.fullmatch(name):
        raise ValueError(f"{where}: {NAME_RULE}")
    if not isinstance(table, dict):
        raise ValueError(f"{where}: write a table, [{where}], with an address in it")
    entry = convert_table(known_keys(table, NodeEntry, f"{where}."), NodeEntry, f"{where}.")
    _check_bind(entry.bind, f"{where}.")
    level_named(entry.log_level or "info", f"{where}.log_level")
    if entry.address is not None:
        try:
            HostPort.parse(entry.address)
        except ValueError as error:
            raise ValueError(f"{where}.address: {error}") from error
    return entry


def known_keys(table: Mapping[str, Any], kind: type[Record], where: str) -> dict[str, Any]:
    """Lower-case a table's keys. Raise `ValueError` for a key that `kind` has no field for."""
    known, fields = {}, kind.__struct_fields__
    for key, value in table.items():
        if key.lower() not in fields:
            close = difflib.get_close_matches(key.lower()[:80], fields, 1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(fields)}"
            raise ValueError(f"unknown key {where}{key[:80]}; {hint}")
        if key.lower() in known:
            raise ValueError(f"{where}{key} is given twice, in different letter case")
        known[key.lower()] = value
    return known


def convert_table(table: Mapping[str, Any], kind: type[TableT], where: str) -> TableT:
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).replace("`", "").rpartition(" - at $.")
        raise ValueError(f"{where}{key}: {problem.replace(' | null', '').lower()}") from error


def _check_bind(bind: str | None, where: str) -> None:
    if bind is not None and not _is_ip(bind):
        raise ValueError(f"{where}bind: {bind[:80]!r} is not an IPv4 address")


def _check_apart(nodes: Mapping[str, NodeEntry]) -> None:
    spellings: dict[str, str] = {}
    for name in nodes:
        other = spellings.setdefault(name.lower(), name)
        if other != name:
            raise ValueError(f"nodes.{name}: only letter case tells it from {other}")
    places = sorted((entry.place, name) for name, entry in nodes.items() if entry.address)
    for (place, name), (next_place, next_name) in pairwise(places):
        if place.overlaps(next_place):
            raise ValueError(
                f"nodes.{next_name}.address: {next_place} is too close to {name}'s {place}; "
                f"a node takes {PORTS_PER_NODE} ports"
            )
    dialled = [(place.is_loopback, name) for place, name in places if not nodes[name].guest]
    if dialled and min(dialled)[0] != max(dialled)[0]:
        raise ValueError(
            f"nodes.{max(dialled)[1]}.address: {min(dialled)[1]} could not reach a loopback "
            "address; give every node an address on the network, or none"
        )


def _is_ip(text: str) -> bool:
    try:
        ipaddress.IPv4Address(text)
    except ValueError:
        return False
    return True
