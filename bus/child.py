"""The start of a child process: one actor, joined to its parent's bus.

The child is not restarted from within. If its actor crashes it exits, and the parent decides.
"""

import asyncio
import ctypes
import faulthandler
import logging
import os
import pkgutil
import signal
import sys
from random import Random

from .codec import unpack
from .epoch import Epoch
from .keys import ClusterKey
from .machine import CHILD_ACTOR, Birth, Machine
from .runtime import Runtime
from .zeromq import ZeroMQTransport

PR_SET_PDEATHSIG = 1
# Keeps the parent's timers on time while its children use every core.
NICENESS = 10


async def live(birth: Birth) -> None:
    actor_class = pkgutil.resolve_name(birth.entry)
    settings = unpack(birth.settings)
    transport = ZeroMQTransport(birth.peer, ClusterKey(birth.key))
    transport.introduce(birth.parent, birth.parent_endpoints)
    runtime = Runtime(birth.peer, transport, Machine(), Random(), Epoch(follows_newest=True))
    runtime.start(CHILD_ACTOR, lambda ctx: actor_class(ctx, settings), max_restarts=0)
    # The parent has no way to a child that has not dialled.
    transport.dial(birth.parent)
    await runtime.failed
    os._exit(1)  # an offloaded call may never return


def main() -> None:
    # The kernel can kill a child that holds the GIL; a watchdog thread cannot.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    birth = unpack(sys.stdin.buffer.read())
    assert isinstance(birth, Birth)
    if os.getppid() != birth.parent_pid:
        sys.exit("the parent died before this process had started")
    os.nice(NICENESS)
    faulthandler.enable()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("shoal").setLevel(logging.DEBUG)
    asyncio.run(live(birth))


if __name__ == "__main__":
    main()
