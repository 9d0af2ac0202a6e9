"""Jobs on a simulated cluster. Only the engine is replaced: it slowly reads a number."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

from shoal.actors.coordinator.messages.jobs import (
    COORDINATOR,
    ENDED,
    AddPages,
    AwaitJob,
    ChangeJobs,
    JobChanged,
    JobSpec,
    Page,
    SubmitJob,
    input_owner,
)
from shoal.actors.coordinator.messages.rows import ListRows
from shoal.actors.inference.api.source_check import SourceGone
from shoal.actors.inference.api.worker_plan import WorkerPlan
from shoal.actors.inference.formats import (
    InputFile,
    InputPage,
    ModelBundle,
    Variant,
    decode_page,
    decode_results,
    encode_page,
)
from shoal.actors.inference.worker.actor import Worker
from shoal.actors.replication.api.upload import UploadItem, upload
from shoal.bus import pack
from shoal.client.jobs.locality import arrange
from shoal.client.store import blobs
from shoal.vision.records import PARITY_FILE, ModelSource, Result
from tests.sim.cluster import Cluster, blob_of
from tests.support.records import inference_config, prepared_model, ranked, ranking_of

LOAD_S = 0.5
BAD = b"bad"


class Engine:
    def __init__(self, worker, model):
        self.worker, self.name, self.cost_s = worker, model.source.name, float(model.reason)

    def run(self, page):
        worker, farm = self.worker, self.worker.farm
        worker.cost_s = self.cost_s * farm.slowness.get(worker.node, 1)
        farm.switches += worker.model not in (None, self.name)
        worker.model = self.name
        for file in page.files:
            worker.require_source(page)
            is_staged = file.path.startswith(b"/staging") and not file.error
            content = farm.cluster[worker.node].staging.read(file.path) if is_staged else file.path
            if member := file.member:
                content = content[member.offset :][: member.size_bytes]
            farm.computed[self.name, content] += 1
            farm.by_node[worker.node] += 1
            farm.busy_s[self.name] += worker.cost_s
            if file.error or content.startswith(BAD):
                yield [Result(file.error or "not an image")]
            else:
                yield [ranked([int(content)], [1.0], farm.embeddings.get(self.name))]

    def compute_requests(self, images):
        """Each step comes with the time that it takes."""
        farm, peer = self.worker.farm, self.worker.ctx.address.peer
        for image in (image.content for image in images):
            farm.answered[peer] += 1
            if image == b"crash":
                farm.cluster.world.children[peer].kill(-11)
            answer = ranked([int(image)], [1.0]) if image.isdigit() else Result("not an image")
            yield [answer], 10_000 if image in (b"crash", b"hang") else self.cost_s


class TimedWorker(Worker):
    def __init__(self, ctx, settings, farm):
        super().__init__(ctx, settings)
        self.farm, self.node, self.model, self.cost_s = farm, settings.manager.peer, None, 0

    async def open(self, job):
        await self.ctx.sleep(self.farm.load_s)
        if job.model.precision in self.farm.crashing_precisions:
            self.farm.cluster.world.children[self.ctx.address.peer].kill(-11)
            await self.ctx.sleep(10_000)
        has_no_gpu = job.model.device == "cuda" and not self.farm.cluster[self.node].plan.gpus
        if (self.node, job.model.source.name) in self.farm.unloadable or has_no_gpu:
            raise OSError("it is damaged")
        self.farm.loads += 1
        self.farm.precisions[job.model.source.name] = job.model.precision
        return Engine(self, job.model), 0.1

    def require_source(self, page):
        if b"/share/" in page.roots and self.node in self.farm.blind:
            raise SourceGone(b"/share/", "it is empty")

    async def step(self, steps):
        answers, cost_s = next(steps)
        await self.ctx.sleep(cost_s)
        return answers

    async def advance(self, stint, should_pause):
        while not (stint.is_over or should_pause()):
            before = len(stint.ready)
            stint.advance(iter([False, True]).__next__)
            if len(stint.ready) > before:
                await self.ctx.sleep(self.cost_s)
                stint.ready.append((stint.ready.pop()[0], self.cost_s))


def bundle_of(name, cost_s):
    """Packed; and the upload item of its weights."""
    weights = blobs.upload_item_of_bytes(name.encode())
    files = ("model.bin", weights.blob), (PARITY_FILE, weights.blob)
    facts = {"source": ModelSource("timm", name), "reason": str(cost_s), "fingerprint": name}
    variants = [
        Variant(prepared_model(**facts, **how), files, needs)
        for how, needs in [
            ({"device": "cuda", "precision": "bf16"}, ("cuda",)),
            ({"precision": "bf16"}, ("bf16",)),
            ({}, ()),
        ]
    ]
    settings = inference_config(variants[0].model, waits=True)
    return pack(ModelBundle(settings, tuple(variants), None)), weights


class Farm:
    """A cluster with workers, a client, and a diary of what was computed."""

    def __init__(self, cluster, workers):
        self.cluster, self.client = cluster, cluster.client()
        self.computed, self.by_node, self.busy_s = Counter(), Counter(), Counter()
        self.slowness, self.blind, self.unloadable = {}, set(), set()
        self.crashing_precisions = set()
        self.loads = self.switches = 0
        self.load_s, self.answered = LOAD_S, Counter()
        self.pages, self.precisions = {}, {}
        # By model: bytes that each of its results carries, as those of other kinds do.
        self.embeddings = {}
        for machine in cluster.machines.values():
            machine.plan = WorkerPlan(workers, 1, capabilities=("bf16",)) if workers else None
        cluster.world.substitutes["worker"] = lambda ctx, settings: TimedWorker(ctx, settings, self)

    async def ask(self, request):
        return await self.client.leader_client.ask_leader(COORDINATOR, request, 10_000)

    async def submit(self, id, inputs, cost_s=0.03, stored=False, page_size=1000, **terms):
        """`inputs` is a count, or their contents. The job's id is its model's name too."""
        inputs = [b"%d" % n for n in range(inputs)] if isinstance(inputs, int) else inputs
        bundle, weights = bundle_of(id, cost_s)
        terms |= {"name": id, "model": id, "is_open": True, "claims_inputs": True}
        await self.ask(SubmitJob(JobSpec(id, "classify", bundle, (), **terms)))
        await blobs.keep(self.client.catalog_client, [weights], id)
        pages = self.pages[id] = []
        for first in range(0, len(inputs), page_size):
            page = await self._page(id, first, inputs[first : first + page_size], stored)
            await self.ask(AddPages(id, len(pages), (page,), first + page_size >= len(inputs)))
            pages.append(page)

    async def _page(self, id, first, contents, stored):
        line, homes = self.client.catalog_client, ()
        files = [
            InputFile(content, b"", blob_of(content) if stored else None) for content in contents
        ]
        if stored:
            slots = {m.name: m.plan.workers for m in self.cluster.machines.values() if m.plan}
            files, homes = arrange(files, await line.placement(), slots)
            owners = ((input_owner(id, index),) for index in range(first, first + len(files)))
            upload_items = [
                UploadItem(None, f.blob, f.path, o) for f, o in zip(files, owners, strict=True)
            ]
            await upload(line, upload_items, skips_unchanged=True)
        page = InputPage(b"/share", tuple(files), (b"/share/",) * (not stored))
        await blobs.keep(line, [upload_item := blobs.upload_item_of_bytes(encode_page(page))], id)
        return Page(upload_item.blob.digest, len(files), homes)

    async def status(self, id):
        return await self.ask(AwaitJob(id, 0))

    async def change(self, id, **changes):
        await self.ask(ChangeJobs(JobChanged(id, self.cluster.random.getrandbits(63), **changes)))

    async def finish(self, id, within_s=300):
        async with asyncio.timeout(within_s):
            while (job := await self.ask(AwaitJob(id, 5))).state not in ENDED:
                self.cluster.invariants.check()
        return job

    def job(self, id):
        """As the leader has it, at no cost in time."""
        leader = self.cluster.leader
        return leader and leader.actors[COORDINATOR]._state.table.jobs.get(id)

    def done(self, id):
        return job.done if (job := self.job(id)) else 0

    async def rows(self, id):
        """Pairs of the user's index and the class, or None for an error; in order."""
        line, indexes, rows, start = self.client.catalog_client, [], [], 0
        for content in await blobs.read_all(line, [page.digest for page in self.pages[id]], ""):
            files, first = decode_page(content).files, len(indexes)
            indexes += (
                first + (index if f.place is None else f.place) for index, f in enumerate(files)
            )
        while segments := (await self.ask(ListRows(id, start))).segments:
            blocks = await blobs.read_all(line, [segment.digest for segment in segments], "")
            for item, block in zip(segments, blocks, strict=True):
                answers = enumerate(decode_results(block)[item.offset :][: item.count], item.first)
                rows += (
                    (indexes[at], None if a.error else ranking_of(a).classes[0])
                    for at, a in answers
                )
            start = segments[-1].first + segments[-1].count
        return sorted(rows, key=lambda row: row[0])

    async def is_exact(self, id, count):
        job = await self.finish(id)
        return job.state == "done" and await self.rows(id) == [(n, n) for n in range(count)]

    @property
    def recomputed(self):
        return self.computed.total() - len(self.computed)

    def workers(self, node=""):
        return [
            child for peer, child in self.cluster.world.children.items() if peer.startswith(node)
        ]


@asynccontextmanager
async def farming(seed, nodes, workers=1):
    farm = Farm(cluster := Cluster(seed, nodes), workers)
    async with cluster.watched():
        await cluster.start()
        yield farm
