"""Slurm, PBS and LSF, through PSI/J's scripts, commands and parsers.

The commands are run here, one at a time, and not by PSI/J's own thread, which takes a controller
that does not answer for the failure of every job.
"""

import io
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import ClassVar

from psij import Job, JobAttributes, JobExecutor, JobSpec, JobState, ResourceSpecV1, SubmitException
from psij.executors.batch.batch_scheduler_executor import BatchSchedulerExecutor

from ....bus import Refused
from ..dockets import Docket
from ..messages import Phase
from ..papers import SCRIPT
from .base import Backend, Report, Seen, lay_out, require_commands, run, withdraw_key

JOB_FILE = "job.sh"
# PSI/J puts its folder between double quotes, where a name with a space or a $ is not safe. So it
# is given this word, which then becomes the scheduler's variable for where the job was submitted.
_FOLDER = "SHOAL_SUBMIT_FOLDER"


@cache
def _executor(name: str) -> BatchSchedulerExecutor:
    executor = JobExecutor.get_instance(name)
    assert isinstance(executor, BatchSchedulerExecutor)
    return executor


class Scheduler(Backend):
    commands: ClassVar[tuple[str, ...]]
    folder_variable: ClassVar[str]
    # PSI/J's scripts leave the job's name out.
    name_option: ClassVar[str]

    def submit(self, docket: Docket, papers: Mapping[str, bytes]) -> str:
        lay_out(docket.folder, {**papers, JOB_FILE: (script := self._script(docket).encode())})
        said = run(self._submit_command(docket), docket.folder, script)
        try:
            return self._psij.job_id_from_submit_output(said)
        except (SubmitException, IndexError):
            raise Refused(f"{self.commands[0]} gave no id: {said[:200]}") from None

    def report(self, dockets: Sequence[Docket]) -> Report:
        try:
            found = self._jobs(dockets)
        except Refused as error:
            return {docket.tag: error for docket in dockets}
        return {docket.tag: found.get(docket.tag) for docket in dockets}

    def cancel(self, docket: Docket) -> None:
        withdraw_key(docket)
        run(self._psij.get_cancel_command(docket.native_id))

    def describe(self, docket: Docket) -> str:
        lines = filter(None, self._script(docket).splitlines())
        return f"# {shlex.join(self._submit_command(docket))}\n" + "\n".join(lines) + "\n"

    def check(self, folder: str) -> None:
        require_commands(*self.commands)
        lay_out(folder, {})

    @property
    def _psij(self) -> BatchSchedulerExecutor:
        return _executor(self.spec.backend)

    @property
    def _minutes(self) -> int:
        return math.ceil(self.spec.walltime_s / 60)

    def _resources(self) -> ResourceSpecV1 | None:
        return None

    def _duration(self) -> str:
        return str(self._minutes)

    def _options(self) -> list[str]:
        """For what PSI/J's script does not say."""
        return []

    def _launcher(self) -> list[str]:
        """Starts a process on each node."""
        return ["mpirun", "-n", str(self.spec.nodes), "--map-by", "node", "--bind-to", "none"]

    def _job(self, docket: Docket) -> Job:
        spec = self.spec
        attributes = JobAttributes(queue_name=spec.partition or None, account=spec.account or None)
        return Job(
            JobSpec("bash", name=docket.tag, resources=self._resources(), attributes=attributes)
        )

    def _script(self, docket: Docket) -> str:
        launcher = self._launcher() * (self.spec.nodes > 1)
        # With `exec`, the node is the job's own process, and is given time after SIGTERM.
        command = ["exec", *launcher, "bash", os.path.join(docket.folder, SCRIPT)]
        job, script = self._job(docket), io.StringIO()
        context: dict[str, object] = {"job": job, "formatted_job_duration": self._duration()}
        context["psij"] = {"launch_command": command, "script_dir": _FOLDER}
        self._psij.generate_submit_script(job, context, script)
        return script.getvalue().replace(f'"{_FOLDER}/', f'"${self.folder_variable}/')

    def _submit_command(self, docket: Docket) -> list[str]:
        program, *rest = self._psij.get_submit_command(
            self._job(docket), Path(docket.folder, JOB_FILE)
        )
        # The name comes last, since a job is found by it.
        return [
            program,
            *self._options(),
            *self.spec.arguments,
            self.name_option,
            docket.tag,
            *rest,
        ]

    def _jobs(self, dockets: Sequence[Docket]) -> dict[str, Seen]:
        tags = {docket.native_id: docket.tag for docket in dockets if docket.native_id}
        if not tags:
            return {}
        said = run(self._psij.get_status_command(list(tags)))
        try:
            statuses = self._psij.parse_status_output(0, said)
        except (ValueError, KeyError, AssertionError) as error:
            raise Refused(f"PSI/J cannot read what {self.commands[1]} said: {error!r}") from error
        return {
            tags[id]: Seen(_phase(status.state), id, status.message or "")
            for id, status in statuses.items()
            if id in tags
        }


class Slurm(Scheduler):
    commands = "sbatch", "squeue", "scancel"
    folder_variable = "SLURM_SUBMIT_DIR"
    name_option = "--job-name"

    WAITING = frozenset({"PENDING", "CONFIGURING", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"})
    OVER = frozenset(
        {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"}
        | {"BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"}
    )

    def check(self, folder: str) -> None:
        super().check(folder)
        docket = Docket("shoal-check", "", self.spec, "", folder, 0)
        command = self._submit_command(docket)[:-1]
        run([command[0], "--test-only", *command[1:]], folder, self._script(docket).encode())

    def _resources(self) -> ResourceSpecV1:
        spec = self.spec
        return ResourceSpecV1(
            node_count=spec.nodes,
            processes_per_node=1,
            cpu_cores_per_process=spec.cores,
            exclusive_node_use=not spec.cores,
        )

    def _options(self) -> list[str]:
        return ["--no-requeue", *[f"--gres=gpu:{self.spec.gpus}"] * bool(self.spec.gpus)]

    def _launcher(self) -> list[str]:
        # Some versions give a step one core, whatever the job has.
        return ["srun", f"--cpus-per-task={self.spec.cores}" if self.spec.cores else "--whole"]

    def _jobs(self, dockets: Sequence[Docket]) -> dict[str, Seen]:
        """By name, which also finds one whose id was lost. PSI/J fails on a reason with a space."""
        names, found = ",".join(docket.tag for docket in dockets), {}
        command = [
            "squeue",
            "--me",
            "--all",
            "--noheader",
            "--states=all",
            f"--name={names}",
            "--format=%j %i %T %r",
        ]
        for line in run(command).splitlines() if dockets else ():
            with suppress(ValueError):
                tag, id, state, reason = line.split(maxsplit=3)
                if state in self.OVER:
                    found[tag] = Seen("ended", id, f"Slurm says {state}")
                else:
                    is_waiting = state in self.WAITING
                    reason *= is_waiting and reason != "None"
                    found[tag] = Seen("queued" if is_waiting else "running", id, reason)
        return found


class Pbs(Scheduler):
    commands = "qsub", "qstat", "qdel"
    folder_variable = "PBS_O_WORKDIR"
    name_option = "-N"

    def _duration(self) -> str:
        return f"{self._minutes // 60}:{self._minutes % 60:02}:00"

    def _options(self) -> list[str]:
        spec = self.spec
        each = f":ncpus={spec.cores}" * bool(spec.cores) + f":ngpus={spec.gpus}" * bool(spec.gpus)
        place = "scatter" if spec.cores else "scatter:exclhost"
        return ["-l", f"select={spec.nodes}:mpiprocs=1{each}", "-l", f"place={place}"]


class Lsf(Scheduler):
    commands = "bsub", "bjobs", "bkill"
    folder_variable = "LS_SUBCWD"
    name_option = "-J"

    def _options(self) -> list[str]:
        spec, cores = self.spec, self.spec.cores or 1
        gpus = ["-gpu", f"num={spec.gpus}"] * bool(spec.gpus)
        return [
            "-n",
            str(spec.nodes * cores),
            "-R",
            f"span[ptile={cores}]",
            *gpus,
            *["-x"] * (not spec.cores),
        ]

    def _submit_command(self, docket: Docket) -> list[str]:
        """bsub reads the #BSUB lines of a script that comes on its standard input."""
        return super()._submit_command(docket)[:-1]


def _phase(state: JobState) -> Phase:
    return "ended" if state.final else "running" if state == JobState.ACTIVE else "queued"
