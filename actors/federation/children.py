"""A child that computes for an actor: started when it is needed, and again if it dies."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...bus import Child, ChildDied, Context, Done, Launch, Message, Refused, Request
from ...bus.message import ReplyT

TRIES = 3


def launch(kind: str, settings: Message, threads: int = 1) -> Launch:
    environment = {
        "OMP_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    if kind == "trainer":
        # Or glibc gives each step's activations back, and the next step faults them in again.
        environment |= {
            "MALLOC_MMAP_THRESHOLD_": f"{32 << 20}",
            "MALLOC_TRIM_THRESHOLD_": f"{256 << 20}",
        }
    return Launch(kind, f"{__package__}.{kind}:{kind.title()}", settings, environment)


class Assistant:
    def __init__(self, ctx: Context, how: Launch) -> None:
        self._ctx, self._launch = ctx, how
        self.child: Child | None = None

    @classmethod
    def of_kind(cls, ctx: Context, kind: str) -> "Assistant":
        return cls(ctx, launch(kind, Done()))

    def wake(self) -> Child:
        if not self.child or self.child.exited.done():
            try:
                self.child = self._ctx.spawn(self._launch)
            except OSError as error:
                raise Refused(f"cannot start a process: {error.strerror}") from error
        return self.child

    async def ask(self, request: Request[ReplyT]) -> ReplyT:
        for _ in range(TRIES):
            try:
                return await self._ctx.ask_child(self.wake(), request)
            except ChildDied as death:
                cause = str(death)
        raise Refused(f"its {self._launch.kind} ended {TRIES} times: {cause}")

    def dismiss(self) -> None:
        if self.child:
            self.child.kill()
            self.child = None

    @contextmanager
    def hired(self) -> Iterator["Assistant"]:
        try:
            self.wake()
            yield self
        finally:
            self.dismiss()
