"""`local` and `ssh`: the same few lines of shell, on this machine or on a host.

The lines are fixed, and get the folder as an argument. The key travels on their standard input.
"""

import shlex
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from shoal.actors.pilots.bootstrap import KEY, SCRIPT
from shoal.actors.pilots.submissions import SubmissionRecord
from shoal.bus import Refused

from .base import Backend, BackendStatus, Report
from .machines import OUTPUT_BYTES, as_tar, ssh_command

HOSTS_AT_ONCE = 16

_START = f"""set -e; umask=$(umask); umask 077; mkdir -p -- "$1"; cd -- "$1"
tar -xmf -; umask "$umask"
setsid bash "$PWD/{SCRIPT}" </dev/null >node.out 2>&1 & echo $! >pid; cat pid"""
# A pid may have been reused, so the arguments of its process must name the folder. Just after the
# fork they are still the starting shell's, which do too.
_FIND = """pid=$(cat -- "$1/pid" 2>/dev/null)
runs() { [ -n "$pid" ] && grep -qsaF -- "${1##*/}" "/proc/$pid/cmdline"; }
"""
_REPORT = (
    _FIND + 'if runs "$1"; then echo "running $pid"; elif [ -n "$pid" ]; then echo "ended $pid"; fi'
)
_CANCEL = (
    _FIND
    + f"""rm -f -- "$1/{KEY}"; runs "$1" || exit 0; kill -s TERM -- "-$pid" 2>/dev/null
for _ in $(seq 80); do runs "$1" || exit 0; sleep 0.1; done; kill -s KILL -- "-$pid" """
)
_OUTPUT = f'[ ! -e "$1/node.out" ] || tail -c {OUTPUT_BYTES} -- "$1/node.out"'
_CLEAR = 'rm -rf -- "$1"'


class Shell(Backend):
    def submit(self, submission: SubmissionRecord, files: Mapping[str, bytes]) -> str:
        # The pid is the last word, since a login script may print before it.
        words = self._run(_START, submission, as_tar(files)).split()
        return words[-1] if words else ""

    def report(self, submissions: Sequence[SubmissionRecord]) -> Report:
        def one(submission: SubmissionRecord) -> BackendStatus | Refused | None:
            try:
                match self._run(_REPORT, submission).split()[-2:]:
                    case [("running" | "ended") as phase, pid]:
                        return BackendStatus("running" if phase == "running" else "ended", pid)
            except Refused as error:
                # For one that has yet to be submitted, a host that is down is a failed try.
                return error if submission.native_id else None
            return None

        with ThreadPoolExecutor(HOSTS_AT_ONCE) as pool:
            return dict(
                zip(
                    (submission.tag for submission in submissions),
                    pool.map(one, submissions),
                    strict=True,
                )
            )

    def cancel(self, submission: SubmissionRecord) -> None:
        self._run(_CANCEL, submission)

    def describe(self, submission: SubmissionRecord) -> str:
        where = (
            f"On {submission.host}, by {shlex.join(self._ssh(submission.host))}"
            if submission.host
            else "Here"
        )
        return (
            f"# {where}, in the background:\nbash {shlex.quote(f'{submission.folder}/{SCRIPT}')}\n"
        )

    def check(self, folder: str) -> None:
        self.machine.require_commands(
            *([self.spec.ssh[0]] if self.spec.hosts else ["bash", "setsid", "tar"])
        )

    def output(self, submission: SubmissionRecord) -> str:
        return self._run(_OUTPUT, submission)

    def clear(self, submission: SubmissionRecord) -> None:
        self._run(_CLEAR, submission)

    def _run(self, lines: str, submission: SubmissionRecord, input: bytes = b"") -> str:
        command = ["sh", "-c", f"cd; {lines}", "sh", submission.folder]
        if submission.host:
            command = [*self._ssh(submission.host), shlex.join(command)]
        return self.machine.run(command, input=input)

    def _ssh(self, host: str) -> list[str]:
        return ssh_command([*self.spec.ssh, *self.spec.arguments], host)
