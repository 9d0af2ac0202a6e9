"""Starting and stopping the node processes of this machine."""

import signal
import subprocess
import sys
import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress

import psutil

from shoal.actors.deployment.folders import ClusterFolder, DataFolder, cache_folder
from shoal.client.errors import ShoalError

STOP_TIMEOUT_S = 10.0
START_TIMEOUT_S = 120.0


def start_detached(
    folder: ClusterFolder, names: Sequence[str], joining: Container[str] = ()
) -> None:
    """Start nodes in the background, and wait until they listen. Those in `joining` may rejoin."""
    from shoal.actors import daemon  # slow, and most commands run no node

    # -P: files in the user's folder must not shadow modules.
    program = sys.executable, "-P", "-m", daemon.__name__
    launches = {
        name: subprocess.Popen(
            [*program, folder.path, name, cache_folder(), "join" if name in joining else "resume"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            cwd="/",
            start_new_session=True,
        )
        for name in names
    }
    failures = []
    advice = f"Remove the cause, or change the node in {folder.config_file}, and try again."
    for name, launch in launches.items():
        try:
            text = launch.communicate(timeout=START_TIMEOUT_S)[0].strip().splitlines()
        except subprocess.TimeoutExpired:
            text = [f"it is still not listening after {START_TIMEOUT_S:.0f} s"]
        if text[-3:-2] == [daemon.FAILED]:  # the error has a second line, with its own advice
            advice = text.pop()
        if daemon.READY not in text:
            failures.append(f"{name} did not start: {text[-1] if text else 'it was killed'}")
    if failures:
        others = f" ({len(failures) - 1} more failed too)" if len(failures) > 1 else ""
        rest = " The other nodes are running." if len(failures) < len(names) else ""
        raise ShoalError(f"{failures[0]}{others}\n{advice}{rest}")


def check_running(name: str, data: DataFolder) -> None:
    if not data.holder():
        with suppress(OSError):
            raise ShoalError(data.last_error.read_text(errors="replace"))
        raise ShoalError(f"{name} has stopped.\nSee `shoal node logs {name}`.")


def stop(nodes: Mapping[str, DataFolder], on_note: Callable[[str], None]) -> list[str]:
    """Stop nodes, wait until they have exited, and return the names of those that were running."""
    processes = {}
    for name, data in nodes.items():
        with suppress(psutil.NoSuchProcess):
            if pid := data.holder():
                processes[name] = psutil.Process(pid)
    try:
        for number in (signal.SIGTERM, signal.SIGCONT):
            _signal(list(processes.values()), number)
    except psutil.AccessDenied as error:
        raise ShoalError(f"cannot stop pid {error.pid}: it is another user's") from error
    if stubborn := _wait_until_gone(processes):
        on_note(f"Killing {', '.join(stubborn)}, which did not stop in {STOP_TIMEOUT_S:.0f} s.")
        _signal([processes[name] for name in stubborn], signal.SIGKILL)
        if stuck := _wait_until_gone(processes):
            raise ShoalError(f"{', '.join(stuck)} cannot be killed; is a disk hanging?")
    return list(processes)


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _wait_until_gone(processes: Mapping[str, psutil.Process]) -> list[str]:
    deadline = time.monotonic() + STOP_TIMEOUT_S
    while (left := [n for n in processes if _runs(processes[n])]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return left


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        # Its last thread closes its files, and may outlast the first.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
