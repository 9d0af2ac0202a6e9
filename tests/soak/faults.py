"""Up to three of seven nodes fail at once. The next wave waits until the cluster has healed."""

import time
from collections import Counter
from contextlib import suppress

from shoal.client import ClusterUnavailable
from tests.support.processes import wait_for

NODES = [f"n{number}" for number in range(1, 8)]
MOST_AT_ONCE = 3
HEALING_S = 300
# It is only ever paused, so that whatever leaks has the whole run to add up.
ELDER = "n1"


def strike(cluster, random):
    """Returns what it did, in counts."""
    victims = random.sample(NODES, random.randint(1, MOST_AT_ONCE))
    if random.random() < 0.5 and (leader := cluster.leader) not in victims:
        victims[0] = leader
    faults = {
        name: "pause" if name == ELDER else random.choice(["kill", "kill", "pause", "stop", "wipe"])
        for name in victims
    }
    seconds = random.choice([1, 5, 15, 40])
    print(f"{time.strftime('%T')} for {seconds} s: {faults}", flush=True)
    for name, fault in faults.items():
        (cluster.client.stop_node if fault == "stop" else getattr(cluster, fault))(name)
    time.sleep(seconds)
    for name, fault in faults.items():
        (cluster.resume if fault == "pause" else cluster.restart)(name)
    heal(cluster)
    return Counter(f"{fault}s" for fault in faults.values())


def heal(cluster):
    def has_healed():
        time.sleep(0.5)
        with suppress(ClusterUnavailable):
            now = cluster.client.overview()
            is_whole = now.store and not (now.store.under_replicated or now.store.pending_copies)
            return is_whole and now.tolerance == MOST_AT_ONCE

    wait_for(has_healed, HEALING_S)
