"""A seeded world for the real actors: virtual time, a faulty network, and children that die."""

import asyncio
import itertools
import pkgutil
import selectors
from random import Random

from shoal.bus import Address, Exit, Runtime


class _SkippingSelector(selectors.SelectSelector):
    """Instead of waiting for the next timer, moves the clock to it."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing can ever happen again"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _SkippingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def simulate(scenario):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(scenario)


class World:
    def __init__(self, seed, substitutes):
        """`substitutes` maps a child's entry to what is run in its place."""
        self.random = Random(seed)
        self.loss = self.random.choice([0, 0.05, 0.2])
        self.duplication = self.random.choice([0, 0.1])
        self.delay_s = self.random.choice([0.001, 0.05, 0.6])
        self.substitutes = substitutes
        self.wires = {}
        self.children = {}
        self.trace = []
        self.births = itertools.count(1)

    def runtime(self, peer):
        self.wires[peer] = Wire(self, peer)
        return Runtime(peer, self.wires[peer], Host(self, peer), Random(self.random.random()))

    def carry(self, peer, deliver):
        loop, wire = asyncio.get_running_loop(), self.wires.get(peer)
        for _ in range(1 + (self.random.random() < self.duplication)):
            if wire and self.random.random() >= self.loss:
                loop.call_later(self.random.random() * self.delay_s, wire.arrive, deliver)


class Wire:
    def __init__(self, world, peer):
        self.world, self.peer, self.topics, self.is_open = world, peer, [], True

    def attach(self, receiver):
        self.receiver = receiver

    def arrive(self, deliver):
        if self.is_open:
            self.world.trace.append((asyncio.get_running_loop().time(), self.peer))
            deliver(self.receiver)

    def send(self, peer, frames, *, is_reply):
        if self.is_open:
            self.world.carry(peer, lambda receiver: receiver.on_message(self.peer, frames))

    def publish(self, topic, frames):
        for peer, wire in self.world.wires.items():
            if self.is_open and (self.peer, topic) in wire.topics:
                self.world.carry(peer, lambda receiver: receiver.on_event(self.peer, topic, frames))

    def subscribe(self, peer, topic):
        self.topics.append((peer, topic))
        self.world.carry(peer, lambda receiver: receiver.on_subscription(topic))

    def unsubscribe(self, peer, topic):
        self.topics.remove((peer, topic))

    def problem(self, peer):
        return None

    def close(self):
        self.is_open = False


class Host:
    def __init__(self, world, peer):
        self.world, self.peer, self.loop = world, peer, asyncio.get_running_loop()
        self.now, self.call_later = self.loop.time, self.loop.call_later

    async def offload(self, work):
        await asyncio.sleep(self.world.random.random() * 0.02)
        result = work()
        await asyncio.sleep(self.world.random.random() * 0.02)
        return result

    def spawn(self, launch):
        return Child(self.world, f"{self.peer}.{launch.kind}-{next(self.world.births)}", launch)

    def close(self):
        pass


class Child:
    pid = 0

    def __init__(self, world, peer, launch):
        self.world, self.address = world, Address(peer, "main")
        self.exited = asyncio.get_running_loop().create_future()
        make = world.substitutes.get(launch.entry) or pkgutil.resolve_name(launch.entry)
        self.runtime = world.runtime(peer)
        self.runtime.start("main", lambda ctx: make(ctx, launch.settings), max_restarts=0)
        self.runtime.failed.add_done_callback(lambda failed: self.kill(1, str(failed.result())))
        world.children[peer] = self

    def kill(self, code=-9, output=""):
        if self.world.children.pop(self.address.peer, None):
            self.world.wires.pop(self.address.peer).close()
            self.stopping = asyncio.ensure_future(self.runtime.stop())
            self.stopping.add_done_callback(lambda _: self.exited.set_result(Exit(code, output)))


class MemoryLog:
    def __init__(self):
        self.entries, self.saved_term = [], 0

    def term(self):
        return self.saved_term

    def save_term(self, term):
        self.saved_term = term

    def last_index(self):
        return len(self.entries)

    def append(self, entries):
        assert [entry.position for entry in entries] == [
            len(self.entries) + 1 + at for at in range(len(entries))
        ]
        self.entries += entries

    def read(self, after, enough_bytes):
        found = []
        for entry in itertools.islice(self.entries, after, None):
            found.append(entry)
            if (enough_bytes := enough_bytes - len(entry.command)) <= 0:
                break
        return found


class MemoryBlobs(dict):
    def write(self, digest, content):
        self[digest] = content

    def read(self, digest):
        if digest not in self:
            raise FileNotFoundError(2, "No such file or directory")
        return self[digest]
