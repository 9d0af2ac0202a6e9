"""Checks the options of a pilot, and turns them into a `PilotSpec`."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import cast, get_args

import msgspec

from shoal.actors.deployment.config import MAX_WORKERS
from shoal.actors.pilots.messages import MAX_ALLOCATIONS, Backend, PilotSpec
from shoal.client.errors import UsageError
from shoal.client.folders import as_path
from shoal.client.options import PathLike

MAX_SPEC_BYTES = 32 << 10
MAX_NODES = 256
YEAR_S = 365 * 86400.0

# A partition and an account go into a scheduler's script, which has no way to quote them.
_WORD = re.compile(r"[\w@%+=:,./-]*", re.ASCII)
_HOST = re.compile(r"(\w[\w.-]*@)?\w[\w.-]*(:\d{1,5})?", re.ASCII)
_RAY_ADDRESS = re.compile(
    r"(?P<scheme>ray://)?(?P<host>\w[\w.-]*)(:(?P<port>\d{1,5}))?/?", re.ASCII
)
RAY_HEAD_PORT, RAY_CLIENT_PORT = 6379, 10001

Lines = str | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class PilotOptions:
    """The keyword arguments of `Pilots.add`, named after its command's options."""

    count: int | None = None
    max: int | None = None
    nodes: int = 1
    cores: int | None = None
    gpus: int = 0
    walltime_s: float = 3600
    idle_timeout_s: float = 300
    lost_timeout_s: float = 300
    partition: str | None = None
    account: str | None = None
    folder: PathLike | None = None
    python: PathLike | None = None
    setup: Lines = ()
    args: Lines = ()
    hosts: Lines = ()
    login: str | None = None
    address: str | None = None


def spec_of(backend: str, options: PilotOptions) -> PilotSpec:
    backend = str(backend).strip().lower()
    if backend not in get_args(Backend):
        raise UsageError(
            f"there is no back end {backend[:80]!r}; there are {', '.join(get_args(Backend))}"
        )
    _check_numbers(options)
    _check_fit(backend, options)
    hosts = _hosts(options)
    folder, python = (os.fspath(path or "") for path in (options.folder, options.python))
    if hosts or options.login or options.address:  # there, a relative path begins at the home
        folder = folder.removeprefix("~/")
        python = f"~/{python}" if "/" in python and not python.startswith(("/", "~/")) else python
    else:
        folder = folder and os.path.abspath(as_path(folder))
        python = os.path.abspath(as_path(python)) if "/" in python else python
    spec = PilotSpec(
        backend=cast(Backend, backend),
        limit=int(options.max or options.count or len(hosts) or 1),
        follows_backlog=options.max is not None,
        nodes=int(options.nodes),
        cores=options.cores and int(options.cores),
        gpus=int(options.gpus),
        walltime_s=float(options.walltime_s),
        idle_timeout_s=float(options.idle_timeout_s),
        lost_timeout_s=float(options.lost_timeout_s),
        partition=_word(options.partition, "--partition"),
        account=_word(options.account, "--account"),
        folder=folder,
        python=python,
        setup=tuple(line for text in _listed(options.setup) for line in text.splitlines()),
        arguments=_listed(options.args),
        hosts=hosts,
        ssh=_ssh_command(),
        login=_login(options.login),
        address=_ray_address(options.address),
    )
    _check_texts(spec)
    return spec


def _check_numbers(options: PilotOptions) -> None:
    if options.count is not None and options.max is not None:
        raise UsageError("--count and --max exclude each other")
    ranges = {"count": (1, MAX_ALLOCATIONS), "max": (1, MAX_ALLOCATIONS), "nodes": (1, MAX_NODES)}
    for key, (low, high) in (ranges | {"cores": (1, MAX_WORKERS), "gpus": (0, 64)}).items():
        value = getattr(options, key)
        if value is not None and not (isinstance(value, Integral) and low <= int(value) <= high):
            raise UsageError(f"--{key} must be a whole number from {low} to {high:,}")
    if options.nodes * (options.max or options.count or 1) > 4 * MAX_NODES:
        raise UsageError(f"a pilot has at most {4 * MAX_NODES:,} nodes in all")
    for key, least_s in (("walltime", 10), ("idle_timeout", 1), ("lost_timeout", 5)):
        value = getattr(options, f"{key}_s")
        if not (isinstance(value, Real) and least_s <= float(value) <= YEAR_S):
            raise UsageError(f"--{key.replace('_', '-')} must be from {least_s} s to a year")


def _check_fit(backend: str, options: PilotOptions) -> None:
    given = {
        "--partition": options.partition,
        "--account": options.account,
        "--arg": options.args,
        "--nodes": options.nodes > 1,
        "--host": options.hosts,
        "--login": options.login is not None,
        "--address": options.address is not None,
    }
    allowed = {"local": (), "ssh": ("--host", "--arg"), "flux": ("--nodes",), "ray": ("--address",)}
    for flag in (flag for flag, value in given.items() if value):
        if flag not in allowed.get(backend, given.keys() - {"--host", "--address"}):
            raise UsageError(f"the back end {backend} takes no {flag}")
    if backend == "slurm" and any(
        re.match("-M|--clusters?(=|$)", item) for item in _listed(options.args)
    ):
        raise UsageError("a job on another Slurm cluster could not be cancelled; use --login")
    if backend == "ssh" and not options.hosts:
        raise UsageError("name each machine with --host [USER@]HOST[:PORT]")
    if backend == "ray" and options.address is None:
        raise UsageError("name the Ray cluster with --address HOST:PORT")


def _login(text: str | None) -> str:
    if text is not None and not _HOST.fullmatch(str(text).strip()):
        raise UsageError(f"--login: {str(text)[:80]!r} is not [USER@]HOST[:PORT]")
    return str(text or "").strip()


def _ray_address(text: str | None) -> str:
    if text is None:
        return ""
    found = _RAY_ADDRESS.fullmatch(str(text).strip().lower())
    if not found or not 0 < int(found["port"] or 1) < 1 << 16:
        raise UsageError(
            f"--address: {str(text)[:80]!r} is not the HOST:PORT of Ray's head, as `ray start` "
            "prints it, or Ray Client's ray://HOST:PORT"
        )
    port = found["port"] or (RAY_CLIENT_PORT if found["scheme"] else RAY_HEAD_PORT)
    return f"{found['scheme'] or ''}{found['host']}:{port}"


def _hosts(options: PilotOptions) -> tuple[str, ...]:
    words = (word for text in _listed(options.hosts) for word in text.replace(",", " ").split())
    hosts = tuple(dict.fromkeys(words))
    if odd := [host for host in hosts if not _HOST.fullmatch(host)]:
        raise UsageError(f"{odd[0][:80]!r} is not [USER@]HOST[:PORT]")
    if len(hosts) > MAX_ALLOCATIONS:
        raise UsageError(f"a pilot has at most {MAX_ALLOCATIONS} hosts")
    if options.hosts and (options.max or options.count or 1) > len(hosts):
        raise UsageError(f"each allocation takes a host, and there are only {len(hosts)}")
    return hosts


def _word(text: str | None, flag: str) -> str:
    word = str(text or "").strip()
    if not _WORD.fullmatch(word):
        raise UsageError(f"{flag} may have letters a to z, digits and any of _@%+=:,./-")
    return word


def _listed(lines: Lines) -> tuple[str, ...]:
    return (lines,) if isinstance(lines, str) else tuple(map(str, lines))


def _check_texts(spec: PilotSpec) -> None:
    texts = "".join([spec.folder, spec.python, *spec.setup, *spec.arguments])
    if re.search("[\0\ud800-\udfff]", texts):
        raise UsageError("a pilot's folder, set-up lines and arguments must be UTF-8 text")
    if len(msgspec.msgpack.encode(spec)) > MAX_SPEC_BYTES:
        raise UsageError(
            f"a pilot takes up to {MAX_SPEC_BYTES >> 10} KiB; have --setup source a file"
        )


def _ssh_command() -> tuple[str, ...]:
    try:
        return tuple(shlex.split(os.environ.get("SHOAL_SSH", ""))) or ("ssh",)
    except ValueError as error:
        raise UsageError(f"SHOAL_SSH is not a command line: {str(error).lower()}") from None
