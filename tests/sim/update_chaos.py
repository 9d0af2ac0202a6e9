"""One seed's worth of trouble for jobs that update each other, as `job submit --update` makes them.

A collection changes between the jobs. Its inputs are files and members of archives, of which some
are identical and some cannot be read. Results are small, or as large as a mask.
"""

import asyncio
from collections import Counter
from itertools import accumulate

from shoal.actors.coordinator.messages.jobs import (
    AddPages,
    JobSpec,
    Page,
    RemoveJobs,
    Shortcuts,
    SubmitJob,
    input_owner,
)
from shoal.actors.inference.formats import InputFile, InputPage, encode_page, encode_results
from shoal.actors.replication.api.upload import UploadItem, upload
from shoal.client.store import blobs
from shoal.vision.containers.members import TarMember
from tests.sim.chaos import draw_cluster
from tests.sim.cluster import blob_of
from tests.sim.job_chaos import JobNemesis
from tests.sim.jobs import BAD, Farm, bundle_of
from tests.support.records import ranked

PAGE_SIZE = 25
JOBS = 3
RESULT_BYTES = {"classify": 0, "embed": 1500, "detect": 300, "segment": 200_000, "function": 30}


class Collection:
    """Each input is a number, which is also its right answer; or None, which cannot be read."""

    def __init__(self, farm):
        self.farm, self.random = farm, farm.cluster.random
        self.kind = self.random.choice([*RESULT_BYTES])
        self.numbers, self.counts = [], Counter()
        # The numbers that the last job has rows for.
        self.known = set()

    def change(self):
        random = self.random
        self.numbers = [number for number in self.numbers if random.random() < 0.9]
        for _ in range(random.choice([1, 20, 60])):
            number = None if random.random() < 0.1 else random.randrange(150)
            self.numbers.insert(random.randint(0, len(self.numbers)), number)

    async def run_jobs(self):
        farm, require = self.farm, self.farm.cluster.invariants.require
        for id in (f"job{number}" for number in range(JOBS)):
            self.change()
            await self._submit(id)
            job = await farm.finish(id, 600)
            rows = await farm.rows(id)
            require(rows == [*enumerate(self.numbers)], f"{id} does not have exactly one row each")
            reused = sum(number in self.known for number in self.numbers)
            require(job.resumed == reused, f"{id} reused {job.resumed} rows, not {reused}")
            computed = {content for model, content in farm.computed if model == id}
            require(not computed & {*map(content_of, self.known)}, f"{id} computed a reused row")
            self.counts.update(rows=len(rows), reused=job.resumed, shared=job.duplicates)
            self.known = set(self.numbers) - {None}
            await farm.ask(RemoveJobs((id,)))

    async def _submit(self, id):
        farm, catalog = self.farm, self.farm.client.catalog_client
        farm.embeddings[id], farm.pages[id] = bytes(RESULT_BYTES[self.kind]), []
        bundle, weights = bundle_of(id, 0.1)
        terms = {"name": id, "model": id, "is_open": True, "claims_inputs": True}
        await farm.ask(SubmitJob(JobSpec(id, self.kind, bundle, (), **terms)))
        await blobs.keep(catalog, [weights], id)
        for first in range(0, len(self.numbers), PAGE_SIZE):
            numbers = dict(enumerate(self.numbers[first : first + PAGE_SIZE], first))
            reused = {index: number for index, number in numbers.items() if number in self.known}
            page = encode_page(InputPage(b"/share", await self._upload(id, numbers, reused)))
            block = encode_results(ranked([number], [1.0]) for number in reused.values())
            await blobs.keep(catalog, [*map(blobs.upload_item_of_bytes, (page, block))], id)
            originals = {index: self.numbers.index(numbers[index]) for index in numbers}
            shortcuts = Shortcuts(
                blob_of(block).digest,
                tuple((index, 1) for index in reused),
                tuple((i, j) for i, j in originals.items() if i != j and i not in reused),
            )
            added, is_last = (
                Page(blob_of(page).digest, len(numbers)),
                first + PAGE_SIZE >= len(self.numbers),
            )
            await farm.ask(AddPages(id, len(farm.pages[id]), (added,), is_last, shortcuts))
            farm.pages[id].append(added)

    async def _upload(self, id, numbers, reused):
        """Store a page's inputs, as one archive or as files. A reused one claims no blob."""
        contents = [*map(content_of, numbers.values())]
        if self.random.random() < 0.5:
            offsets = accumulate(map(len, contents), initial=0)
            members = [TarMember(next(offsets), len(one), 0, False) for one in contents]
            contents = [b"".join(contents)] * len(contents)
        else:
            members = [None] * len(contents)
        items = [
            UploadItem(None, blob_of(content), content, (input_owner(id, index),))
            for index, content in zip(numbers, contents, strict=True)
            if index not in reused
        ]
        await upload(self.farm.client.catalog_client, items, skips_unchanged=True)
        return tuple(
            InputFile(b"photo", b"", blob_of(content), member=member)
            for content, member in zip(contents, members, strict=True)
        )


def content_of(number):
    return BAD if number is None else b"%d" % number


async def run_update_seed(seed):
    """Raises `Violation`, perhaps in a group. Returns what happened, in counts."""
    cluster = draw_cluster(seed)
    farm = Farm(cluster, cluster.random.randint(1, 2))
    claims = cluster.invariants.store.catalog.namespace.claims_of
    async with cluster.watched():
        await cluster.start()
        nemesis, collection = JobNemesis(farm), Collection(farm)
        async with asyncio.TaskGroup() as group:
            jobs = group.create_task(collection.run_jobs())
            await nemesis.run()
            await cluster.until(jobs.done, 400, "the jobs")
        await cluster.until(lambda: not claims((("", "~"),), 1), 90, "the claims' end")
        failures = [m.failure for m in cluster.machines.values() if m.failure]
        cluster.invariants.require(not failures, f"a node stopped: {failures}")
        return collection.counts + Counter(trace=cluster.world.trace) + nemesis.faults
