"""Simulated machines: a disk that outlives a crash, and a real node that does not."""

import errno
import fnmatch
import math
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace

from shoal.actors.access import rules
from shoal.actors.deployment.config import REPLACE_AFTER_S, HostPort
from shoal.actors.election.entries import LogLimits
from shoal.actors.election.messages import LOG
from shoal.actors.election.opening import open_log
from shoal.actors.federation.messages import CLOUD
from shoal.actors.membership.messages import MEMBERSHIP, Member
from shoal.actors.node import Node
from shoal.actors.replication.messages import holder_of
from shoal.actors.replication.server.staging import StagingFolder
from shoal.bus import Epoch
from shoal.bus.keyring import Keyring
from shoal.bus.keys import ClusterKey
from tests.sim.log_disk import MemoryLog
from tests.sim.memory_quarantine import MemoryQuarantine
from tests.sim.world import Host

KEY = ClusterKey.generate()


class MemoryBlobs(dict):
    is_full = is_read_only = False
    capacity_bytes = 1 << 40
    last_order = 0, 0

    def __init__(self):
        self.quarantine = MemoryQuarantine(self)

    def on_delete(self, digests, quarantines):
        pass

    def room_bytes(self):
        used_bytes = sum(map(len, self.values())) + self.quarantine.size_bytes
        return -1 if self.is_full else self.capacity_bytes - used_bytes

    def require_room(self, size_bytes):
        if self.is_read_only:
            raise OSError(errno.EROFS, "Read-only file system")
        if self.room_bytes() < size_bytes:
            raise OSError(errno.ENOSPC, "No space left on device")

    def write(self, blobs):
        self.require_room(sum(blob.size_bytes for blob, _ in blobs))
        self.update((blob.digest, content) for blob, content in blobs)

    def draft(self, blob):
        self.require_room(blob.size_bytes)
        parts = []
        return SimpleNamespace(
            append=lambda content: self.write([]) or parts.append(content),
            keep=lambda: self.write([(blob, b"".join(parts))]),
            discard=lambda: None,
        )

    def size(self, digest):
        if digest not in self:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return len(self[digest])

    def read(self, digest, offset, size_bytes):
        return self[digest][offset : offset + size_bytes] if self.size(digest) else b""

    def secure(self, digests):
        pass

    def digests(self, after, limit):
        return sorted(digest for digest in self if digest > after)[:limit]

    def delete(self, order, digests, quarantines=False):
        self.require_room(-math.inf)
        if order[0] != self.last_order[0] or order[1] > self.last_order[1]:
            self.on_delete(digests, quarantines)
            self.last_order = order
            for digest in digests:
                content = self.pop(digest, None)
                if not quarantines:
                    self.quarantine.purge([digest])
                elif content is not None:
                    self.quarantine.admit(digest, content)


class MemoryStaging(dict):
    """Folders, each a dict of contents by name. Those of trainings are real."""

    real = None

    def __init__(self, own):
        self.own, self.fetched, self.linked = own, 0, 0

    def path(self, folder):
        return b"/staging/" + folder.encode()

    def open(self, folder, names, nearby):
        if folder.startswith(f"{CLOUD}-"):
            return self.real.open(folder, names, nearby)
        files, fetched = self.setdefault(folder, {}), MemoryBlobs()

        def write(blobs):
            self.fetched += len(blobs)
            files.update((names[blob], content) for blob, content in blobs)

        fetched.write = write
        for blob, name in names.items():
            if blob.digest in self.own:
                files[name], self.linked = self.own[blob.digest], self.linked + 1
        return fetched, [blob for blob, name in names.items() if name not in files]

    def remove(self, folders):
        if self.real:
            self.real.remove(folders)
        for folder in fnmatch.filter(self, folders):
            del self[folder]

    def digests(self, folder):
        return [bytes.fromhex(name) for name in self.get(folder, ())]

    def remove_files(self, folder, digests):
        for digest in digests:
            self.get(folder, {}).pop(digest.hex(), None)

    def read(self, path):
        *_, folder, name = path.decode().split("/")
        return self[folder][name]


def endpoints_of(name):
    return HostPort(f"{name}.example.org", 7400).endpoints


class Machine:
    """It is also its node's `NodeEnvironment`."""

    def __init__(self, world, name, seeds=(), charter=(), host=None, limits=None, is_guest=False):
        self.world, self.name, self.host_name = world, name, host or name
        self.seeds, self.charter, self.is_guest = seeds, charter, is_guest
        self.limits, self.replace_after_s, self.clock_rate = (
            limits or LogLimits(),
            REPLACE_AFTER_S,
            1,
        )
        self.has_copied_charter, self.is_retired, self.join_token = False, False, ""
        self.on_actor = lambda machine, actor: None
        self.node = self.plan = self.runner_config = None
        # A real folder, for the weights of trainings.
        self.spool = None
        # For pilots: a real folder for its submissions, and the cluster's key file.
        self.submitting, self.is_pilot = None, False
        self.key, self.checks_keys = KEY, False
        self.wipe()

    def wipe(self):
        assert not self.node
        self.log, self.blobs, self.peers = MemoryLog(), MemoryBlobs(), {}

    def boot(self):
        random = self.world.random
        has_peers = bool(self.known_peers().keys() - {self.name})
        saved, _ = open_log(self.log, self.name, f"{random.getrandbits(64):016x}", has_peers)
        self.host = Host(self.world, self.name, self.clock_rate)
        runtime = self.world.runtime(
            self.name, Epoch(saved.hard_state.epoch, self.is_guest), self.host
        )
        self.actors = {}
        self._note_actors(runtime)
        me = self.introduce(saved.hard_state.id)
        self.node = Node(runtime, me, self, Path(), self.key)
        if self.checks_keys:
            runtime.restrict(rules.at_a_site if me.is_site else rules.at_a_node)
            self.world.keyrings[self.name] = keyring = Keyring(self.key)
            self.node.start_checking_keys(keyring)
        if not self.is_guest:
            self.node.start_storing(self.log, saved, self.blobs, self.replace_after_s, self.limits)
        self.staging = MemoryStaging(self.blobs)
        if self.spool:
            self.staging.real = StagingFolder(self.spool, SimpleNamespace(path=lambda _: ""))
            checkpoints = self.spool.with_suffix(".checkpoints")
            allowed_data = (Path("/"),) if me.is_site else None
            self.node.start_training(self.spool, checkpoints, self.plan.workers, 1, allowed_data)
        self.node.start_fetching(self.blobs, self.staging)
        if self.plan and not me.is_site:
            self.node.start_computing(self.plan)
        if self.runner_config:
            self.node.start_tasks(self.runner_config)
        if self.submitting:
            self.node.start_submitting(*self.submitting)

    def introduce(self, id):
        """Its record, as a new process."""
        slots, is_site = self.plan.workers if self.plan else 0, self.key.role == "site"
        return Member(
            name=self.name,
            id=id,
            endpoints=replace(endpoints_of(self.name), key=self.key.endpoint_key),
            host=self.host_name,
            pid=self.world.random.randrange(1 << 22),
            data_dir=f"/home/shoal/.local/share/shoal/cluster/data/{self.name}",
            slots=0 if is_site else slots,
            training_slots=slots if is_site else 0,
            is_site=is_site,
            is_guest=self.is_guest,
            is_pilot=self.is_pilot,
            join_token=self.join_token,
        )

    async def crash(self):
        node, self.node = self.node, None
        self.world.wires[self.name].close()
        self.host.pause()
        await node.runtime.stop()

    async def stop(self):
        await self.node.say_goodbye()
        await self.crash()

    @property
    def failure(self):
        failed = self.node and self.node.runtime.failed
        return failed.result() if failed and failed.done() else None

    @property
    def raft(self):
        return self.actors[LOG]._raft

    @property
    def swim(self):
        return self.actors[MEMBERSHIP]._swim

    @property
    def holder(self):
        return holder_of(self.name, self.log.hard_state.id)

    def state_of(self, name):
        member = self.swim.view.get(name)
        return member and member.state

    def founders(self):
        return self.charter

    def is_charter_copied(self):
        return self.has_copied_charter

    def mark_retired(self):
        self.is_retired = True

    def spend_charter(self):
        self.charter = ()

    def known_peers(self):
        return self.peers | {name: endpoints_of(name) for name in self.seeds}

    def remember_peers(self, peers):
        self.peers = peers

    def load(self):
        return self.world.random.random()

    def _note_actors(self, runtime):
        start = runtime.start

        def start_noting(name, make_actor, *more):
            def make(ctx):
                actor = self.actors[name] = make_actor(ctx)
                self.on_actor(self, actor)
                return actor

            start(name, make, *more)

        runtime.start = start_noting
