"""The gateway: takes images, and has workers answer them. It needs no leader and no port.

`discovery.py` finds the workers, and `router.py` chooses among them. A request whose worker is
lost goes to another, and the first answer wins.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from shoal.bus import Actor, Bulk, Context, Endpoints, NoReply, Record, Refused, Unavailable
from shoal.vision.records import Result

from .discovery import WorkerDiscovery
from .messages import (
    UNRESPONSIVE_AFTER_S,
    DownloadPart,
    Infer,
    OnlineImage,
    ScalingConfig,
    TimedResult,
    UploadPart,
    WorkerPing,
    results_from,
    to_parts,
)
from .router import ModelQueue, PendingRequest, RequestRouter, ServedModelInfo, WorkerEndpoint

TICK_S = 0.05
PING_PAUSE_S = 0.25
# Long, since a resent request carries its images again, and TCP loses nothing while connected.
RESEND_S = 2.0
MAX_ATTEMPTS = 5
# An image is to blame once this many workers have crashed or hung on it alone.
CRASHES_TO_REFUSE = 2
# How long a node has to say how its worker died, before a suspect image goes to another worker.
CRASH_REPORT_S = 0.5


class Reply(NamedTuple):
    timed: TimedResult
    worker: str


class InFlightBatch(NamedTuple):
    """A batch at a worker."""

    model_queue: ModelQueue
    requests: list[PendingRequest]
    task: asyncio.Task[None]


class Gateway(Actor):
    def __init__(
        self,
        ctx: Context,
        seeds: Mapping[str, Endpoints],
        scaling: ScalingConfig,
        lease_s: float,
        timeout_s: float,
        on_note: Callable[[str], None],
    ) -> None:
        """A request is given up once no worker has taken one for `timeout_s`."""
        super().__init__(ctx)
        self.router = RequestRouter(scaling)
        self.discovery = WorkerDiscovery(ctx, seeds, self.router, lease_s, self._on_report)
        self.retries = 0
        self._timeout_s, self._on_note = timeout_s, on_note
        # Each batch that is under way, and has not been put back in its queue.
        self._in_flight: dict[WorkerEndpoint, InFlightBatch] = {}
        # The batches that have been put back, but whose first worker may yet answer.
        self._stragglers: dict[WorkerEndpoint, InFlightBatch] = {}
        self._pinging: set[WorkerEndpoint] = set()
        self._peers: set[str] = set()

    async def start(self) -> None:
        self.ctx.start_task(self.discovery.run())
        self.ctx.every(TICK_S, self._tick)

    def offer(self, model_info: ServedModelInfo) -> None:
        self.router.offer(model_info)
        self.discovery.send_demands()

    async def predict(
        self, model_queue: ModelQueue, images: Sequence[bytes], params: Record | None = None
    ) -> list[Reply]:
        """Have workers compute images.

        A bad image gets an error result. Raises `Unavailable` if no worker answers.
        """
        loop, now = asyncio.get_running_loop(), self.ctx.now()
        replies: list[asyncio.Future[tuple[TimedResult | str, str]]] = []
        requests, packed = [], msgspec.msgpack.encode(params or model_queue.model_info.kind.params)
        for image in images:
            reply = loop.create_future()
            replies.append(reply)
            requests.append(PendingRequest(image, now, partial(_resolve, reply), packed))
        model_queue.moved_at = model_queue.moved_at if model_queue.queue else now
        model_queue.queue |= dict.fromkeys(requests)
        self._schedule()
        try:
            answered = []
            for reply in replies:
                result, worker = await reply
                if isinstance(result, str):
                    raise Unavailable(result)
                answered.append(Reply(result, worker))
            return answered
        finally:
            for request in requests:
                request.end("")
                model_queue.queue.pop(request, None)

    async def predict_by_name(self, name: str, image: bytes) -> list[Reply]:
        """Run `predict` on one image, with whichever version of the model is current."""
        return await self.predict(self.router.current[name.lower()], [image])

    def served_keys(self) -> set[str]:
        """Return the keys of the versions that are served, are loading, or still have requests."""
        return set(self.router.model_queues)

    def why_not_ready(self) -> str | None:
        """Say why some model has no worker yet. Raises `Refused` if one cannot be loaded."""
        unready = [
            model_queue
            for model_queue in self.router.current.values()
            if not self.router.is_ready(model_queue)
        ]
        for model_queue in unready:
            reason = self.router.permanent_failure(model_queue)
            if reason:
                raise Refused(f"cannot serve {model_queue.model_info.name}: {reason}")
        return self.blocker(unready[0]) if unready else None

    async def leave(self) -> None:
        """Let the nodes retire this gateway's workers now."""
        await self.discovery.leave()

    def blocker(self, model_queue: ModelQueue) -> str:
        """Why no worker answers."""
        workers = (
            worker
            for worker in self.router.workers.values()
            if model_queue.model_info.key in worker.keys
        )
        unreachable = (
            f"one on {worker.node} is out of reach at {worker.endpoints.messages}; "
            "behind a firewall, set worker_port in cluster.toml"
            for worker in workers
            if not worker.is_confirmed
        )
        why = (
            next(unreachable, None) or self.router.problem(model_queue) or self.discovery.blocker()
        )
        return f"no worker can answer for {model_queue.model_info.name}: {why}"

    def _on_report(self, new: list[WorkerEndpoint]) -> None:
        for endpoint in new:
            self.ctx.introduce(endpoint.address.peer, endpoint.endpoints)
        before, self._peers = self._peers, {worker for worker, _ in self.router.workers}
        for worker in before - self._peers:
            self.ctx.forget(worker)
        self._check_workers()
        self._schedule()

    def _tick(self) -> None:
        self.discovery.pass_time(TICK_S)
        self._check_workers()
        for model_info, failure in list(self.router.switch()):
            model = f"{model_info.name}, version {model_info.version}"
            self._on_note(
                f"Cannot switch to {model}: {failure}" if failure else f"Serving {model}."
            )
        for model_queue in self.router.model_queues.values():
            has_run_out = self.ctx.now() > model_queue.moved_at + self._timeout_s
            is_stuck = model_queue.queue and (
                has_run_out or self.router.permanent_failure(model_queue)
            )
            if is_stuck and not self.router.is_ready(model_queue):
                queue, model_queue.queue, reason = model_queue.queue, {}, self.blocker(model_queue)
                for request in queue:
                    request.end(reason)
        self._schedule()
        self.discovery.send_demands()

    def _check_workers(self) -> None:
        for worker in self.router.workers.values():
            is_cut_off = self.ctx.problem(worker.address.peer) is not None
            worker.is_confirmed &= not is_cut_off
            if worker in self._in_flight and is_cut_off:
                self._in_flight[worker].task.cancel()
            elif worker in self._in_flight and not worker.serves(
                self._in_flight[worker].model_queue
            ):
                self._stragglers[worker] = self._in_flight[worker]
                self._retry(worker)
            elif worker in self._stragglers:
                _, requests, task = self._stragglers[worker]
                if is_cut_off or (not worker.keys and all(request.is_over for request in requests)):
                    task.cancel()
            if worker.keys and not (worker.is_confirmed or worker in self._pinging):
                self._pinging.add(worker)
                self.ctx.start_task(self._ping(worker))

    async def _ping(self, worker: WorkerEndpoint) -> None:
        try:
            await self.ctx.ask(worker.address, WorkerPing(), UNRESPONSIVE_AFTER_S)
            worker.is_confirmed = True
            self._schedule()
        except NoReply:
            await self.ctx.sleep(PING_PAUSE_S)
        self._pinging.discard(worker)

    def _schedule(self) -> None:
        for worker, model_queue, requests in self.router.schedule(self.ctx.now()):
            parts = to_parts([OnlineImage(request.image, request.params) for request in requests])
            task = self.ctx.start_task(self._send(worker, model_queue, requests, parts))
            self._in_flight[worker] = InFlightBatch(model_queue, requests, task)
            task.add_done_callback(partial(self._on_batch_end, worker))

    async def _send(
        self,
        worker: WorkerEndpoint,
        model_queue: ModelQueue,
        requests: list[PendingRequest],
        parts: list[bytes],
    ) -> None:
        model_info, token = model_queue.model_info, self.ctx.random.getrandbits(63)
        # A hung worker is killed by its manager. This limit is for when both are unreachable.
        limit_s = len(requests) * model_info.image_timeout_s + self._timeout_s
        ask = partial(self.ctx.ask, worker.address, timeout_s=limit_s, resend_s=RESEND_S)
        with suppress(NoReply, Refused):
            for number, part in enumerate(parts[:-1]):
                await ask(UploadPart(token, number, Bulk(part)))
            reply = await ask(Infer(model_info.key, token, Bulk(parts[-1]), len(parts) - 1))
            earlier = [await ask(DownloadPart(token, n)) for n in range(reply.earlier_parts)]
            timed_results = results_from(
                [*(part.content.data for part in earlier), reply.last.data]
            )
            for request, timed in zip(requests, timed_results, strict=True):
                model_queue.queue.pop(request, None)
                request.end(timed, worker.address.peer)
            self._in_flight.pop(worker, None)
            # At random, or two gateways that meet at a worker would both leave, and meet again.
            is_avoided = reply.has_waited and self.ctx.random.random() < 0.5
            worker.preference = -self.ctx.now() if is_avoided else self.ctx.now()
            if computed_s := [
                timed_result.compute_s
                for timed_result in timed_results
                if not timed_result.result.error
            ]:
                model_queue.measure(sum(set(computed_s)) / len(computed_s))

    def _on_batch_end(self, worker: WorkerEndpoint, _: asyncio.Task[None]) -> None:
        if worker in self._in_flight:
            for neighbour in (
                endpoint
                for endpoint in self.router.workers.values()
                if endpoint.node == worker.node
            ):
                neighbour.is_confirmed &= bool(neighbour.model_queue) and neighbour is not worker
            self._retry(worker)
        self.router.free(worker)
        self._stragglers.pop(worker, None)
        if not self.ctx.is_closing:
            self._schedule()

    def _retry(self, worker: WorkerEndpoint) -> None:
        model_queue, requests, _ = self._in_flight.pop(worker)
        if self.ctx.is_closing:
            return
        for request in requests:
            request.attempts += 1
            if len(requests) == 1:
                request.lost_alone.append(worker.address.peer)
        self.retries += len(requests)
        self.ctx.start_task(self._put_back(model_queue, requests))

    async def _put_back(self, model_queue: ModelQueue, requests: list[PendingRequest]) -> None:
        first = requests[0]
        if len(first.lost_alone) >= CRASHES_TO_REFUSE:
            await self.ctx.sleep(CRASH_REPORT_S)
            crashes = self.router.crashes(first)
            if len(crashes) >= CRASHES_TO_REFUSE:
                error = f"two workers failed on this image alone; the last {crashes[-1]}"
                first.end(TimedResult(Result(error)))
        for request in (request for request in requests if request.attempts >= MAX_ATTEMPTS):
            request.end(f"{MAX_ATTEMPTS} workers in a row were lost while they had this request")
        model_queue.moved_at = self.ctx.now()
        self.router.model_queues.setdefault(model_queue.model_info.key, model_queue).put_back(
            requests
        )
        self._schedule()


def _resolve(
    reply: asyncio.Future[tuple[TimedResult | str, str]], result: TimedResult | str, worker: str
) -> None:
    if not reply.done():
        reply.set_result((result, worker))
