"""A seeded world for the real actors: virtual time, a faulty network, and processes that fail."""

import asyncio
import itertools
import selectors
import zlib
from functools import partial, wraps
from random import Random

from shoal.bus import Address, Epoch, ExitStatus, Runtime
from shoal.bus.interfaces import PeerError
from shoal.bus.keyring import WITHDRAWN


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


def simulated(test):
    @wraps(test)
    def run(*args, **kwargs):
        simulate(test(*args, **kwargs))

    return run


class World:
    def __init__(self, seed, substitutes=None):
        """`substitutes` maps a child's entry to what is run in its place."""
        self.random = Random(seed)
        self.loss = self.random.choice([0, 0.05, 0.2])
        self.duplication = self.random.choice([0, 0.1])
        self.delay_s = self.random.choice([0.001, 0.05, 0.6])
        self.disk_s = 0.02
        # The share of messages that come seconds late.
        self.stragglers = 0
        # Pairs of peers, from and to, between which nothing passes.
        self.cuts = set()
        # As when the ports for files are closed.
        self.loses_files = False
        self.substitutes = substitutes or {}
        self.wires = {}
        # By node, where keys are checked: its keyring. Other peers hold the key of whom they call.
        self.keyrings = {}
        self.children = {}
        # A digest of every arrival so far.
        self.trace = 0
        self.births = itertools.count(1)
        self.loop = asyncio.get_running_loop()

    def runtime(self, peer, epoch=None, host=None):
        host = host or Host(self, peer)
        self.wires[peer] = wire = Wire(self, peer, host)
        epoch = epoch or Epoch(follows_newest=True)
        return Runtime(peer, wire, host, Random(self.random.random()), epoch)

    def carry(self, sender, peer, deliver):
        wire = self.wires.get(peer)
        if wire and (sender, peer) not in self.cuts:
            for _ in range(1 + (self.random.random() < self.duplication)):
                if self.random.random() >= self.loss:
                    is_late = self.stragglers and self.random.random() < self.stragglers
                    delay_s = self.random.random() * (8 if is_late else self.delay_s)
                    self.loop.call_later(delay_s, wire.arrive, sender, deliver)


class Wire:
    def __init__(self, world, peer, host):
        self.world, self.peer, self.host = world, peer, host
        self.topics, self.is_open = [], True
        # As with real sockets, a peer must have been introduced, or have called.
        self.reachable = {peer.rpartition(".")[0]}

    def attach(self, receiver):
        self.receiver = receiver

    def introduce(self, peer, endpoints):
        self.reachable.add(peer)

    def forget(self, peer):
        self.reachable.discard(peer)

    def listen_for_messages(self, host, port):
        return 1

    def arrive(self, sender, deliver):
        if self.is_open:
            world = self.world
            world.trace = zlib.crc32(f"{world.loop.time()} {self.peer}".encode(), world.trace)
            self.reachable.add(sender)
            self.host.run(lambda: deliver(self.receiver))

    def send(self, peer, frames, *, is_reply, is_file=False):
        if self.is_open and peer in self.reachable and not (is_file and self.world.loses_files):
            deliver = partial(self._deliver, peer, self.world.keyrings.get(self.peer), frames)
            self.world.carry(self.peer, peer, deliver)

    def _deliver(self, peer, own_keyring, frames, receiver):
        """As on real sockets, a message under an unknown key is dropped, and the key looked up."""
        keyring = self.world.keyrings.get(peer)
        if not (keyring and own_keyring) or (key := own_keyring.own.public) == keyring.own.public:
            receiver.on_message(self.peer, frames, None)
        elif holder := keyring.holder_of(key):
            receiver.on_message(self.peer, frames, holder)
        else:
            keyring.look_up(key)

    def publish(self, topic, frames):
        for peer, wire in self.world.wires.items():
            if self.is_open and (self.peer, topic) in wire.topics:
                self.world.carry(
                    self.peer, peer, lambda to: to.on_event(self.peer, topic, frames, None)
                )

    def subscribe(self, peer, topic):
        self.topics.append((peer, topic))
        self.world.carry(self.peer, peer, lambda to: to.on_subscription(topic))

    def unsubscribe(self, peer, topic):
        self.topics.remove((peer, topic))

    def problem(self, peer, is_file=False):
        own, other = map(self.world.keyrings.get, (self.peer, peer))
        if own and other and other.is_withdrawn(own.own.public):
            return PeerError(WITHDRAWN, is_refusal=True, is_key_withdrawn=True)
        return None

    def close(self):
        self.is_open = False


class Host:
    """A process: its clock may drift, and while it is paused, nothing happens in it."""

    def __init__(self, world, peer, clock_rate=1.0):
        self.world, self.peer, self.loop = world, peer, world.loop
        self.clock_rate = clock_rate
        self.held = None

    def pause(self):
        if self.held is None:
            self.held = []

    def resume(self):
        held, self.held = self.held or [], None
        for action in held:
            action()

    def run(self, action):
        if self.held is None:
            action()
        else:
            self.held.append(action)

    def now(self):
        return self.loop.time() * self.clock_rate

    def wall_time(self):
        return 1_700_000_000 + self.now()

    def call_later(self, delay_s, callback):
        def fire():
            self.run(lambda: timer.cancelled() or callback())

        # As on a real clock, some time passes, or a wait for what rounding has left never ends.
        timer = self.loop.call_later(max(delay_s / self.clock_rate, 1e-8), fire)
        return timer

    async def offload(self, work):
        """A crash in the first wait loses the write. One in the second loses only word of it."""
        await self._wait_for_disk()
        result = work()
        await self._wait_for_disk()
        return result

    def spawn(self, launch):
        return Child(self.world, f"{self.peer}.{launch.kind}-{next(self.world.births)}", launch)

    def close(self):
        pass

    async def _wait_for_disk(self):
        done = asyncio.Event()
        self.call_later(self.world.random.random() * self.world.disk_s, done.set)
        await done.wait()


class Child:
    pid, log = 0, ""

    def __init__(self, world, peer, launch):
        self.world, self.address = world, Address(peer, "main")
        self.exited = asyncio.get_running_loop().create_future()
        make = world.substitutes.get(launch.kind, launch.make_actor)
        self.runtime = world.runtime(peer)
        self.runtime.start("main", lambda ctx: make(ctx, launch.settings), max_restarts=0)
        self.runtime.failed.add_done_callback(lambda failed: self.kill(1, str(failed.result())))
        world.children[peer] = self
        world.wires[peer.rpartition(".")[0]].reachable.add(peer)

    def kill(self, code=-9, output=""):
        if self.world.children.pop(self.address.peer, None):
            self.world.wires.pop(self.address.peer).close()
            self.stopping = asyncio.ensure_future(self.runtime.stop())
            self.stopping.add_done_callback(
                lambda _: self.exited.set_result(ExitStatus(code, output))
            )
