"""One seed's worth of trouble for a training."""

import asyncio
import math
from collections import Counter

from shoal.actors.coordinator.messages.jobs import RemoveJobs
from tests.sim.chaos import Nemesis, draw_cluster
from tests.sim.trainings import replayed, schooling


async def run_training_seed(seed):
    """Raises `Violation`, perhaps in a group. Returns what happened, in counts."""
    cluster = draw_cluster(seed)
    random, require, nodes = cluster.random, cluster.invariants.require, [*cluster.machines]
    edges = {
        f"e{edge}@{random.choice(nodes)}": {
            f"c{edge}{client}@{random.choice(nodes)}": random.randint(1, 99)
            for client in range(random.randint(1, 3))
        }
        for edge in range(random.randint(1, 3))
    }
    rounds, claims = random.randint(3, 8), cluster.invariants.store.catalog.namespace.claims_of
    terms = {"edge_rounds": random.randint(1, 2), "fraction": random.choice([0.5, 1])}
    terms["evaluation"] = {"best": "loss", "edge": {"validation": random.randint(0, 1)}}
    async with schooling(cluster, random.randint(1, 2)) as school:
        await school.train("fed", edges, rounds=rounds, deadline=random.choice([3, 600]), **terms)
        await (nemesis := Nemesis(cluster)).run()
        job = await school.finish("fed", 600)
        require((job.state, job.done) == ("done", rounds), f"it ended so: {job.error}")
        records, number = await school.records("fed"), await school.number("fed")
        require(math.isclose(number, replayed(records), rel_tol=1e-5), "the records do not add up")
        require(len(await school.models("fed")) == 1, "its model was not registered once")
        versions = await school.client.versions("fed/fed/checkpoint.safetensors")
        kept = {records[-1].state.winner()[1].round, rounds - 2, rounds - 1, rounds}
        require(len(versions) == len(kept), f"rounds {kept} have {len(versions)} checkpoints")
        for edge, by_split in records[-1].state.edge_best.items():
            require(
                "w" in await school.read(by_split["validation"].weights), f"{edge}'s best is lost"
            )
        await school.ask(RemoveJobs(("fed",)))
        await cluster.until(lambda: not claims((("fed", "fed0"),), 1), 90, "the claims' end")
        require(not cluster.invariants.store.catalog.namespace.files, "checkpoints are left")
        await asyncio.sleep(15)
        require(not cluster.world.children, f"children are left: {[*cluster.world.children]}")
        spooled = [path for path in school.folder.rglob("*") if len(path.name) == 64]
        require(not spooled, f"weights are left: {spooled}")
        failures = [m.failure for m in cluster.machines.values() if m.failure]
        require(not failures, f"a node stopped: {failures}")
        return Counter(rounds=rounds, trace=cluster.world.trace) + nemesis.faults
