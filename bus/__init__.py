"""How actors talk: messages, sockets, keys and the actor runtime. Internal to Shoal.

An actor reaches the world only through its `Context`. Behind every context stands a `Runtime`,
made of a `Transport` (the network) and a `Host` (the clock, threads and child processes).
`zeromq.py` and `machine.py` are the real pair; a simulator supplies its own.

Any message may be lost, late or duplicated, so `ask` repeats and handlers are idempotent.
"""

from .actor import Actor, handles
from .clock import WakingClock
from .codec import pack, unpack
from .context import Context
from .epoch import Epoch
from .errors import BadMessage, ChildDied, Fatal, MessageTooLarge, NoReply, Refused, Unavailable
from .message import (
    FILES,
    Address,
    Bulk,
    Done,
    Endpoints,
    Message,
    Record,
    Request,
    Subscribed,
    host_and_port,
)
from .runtime import Runtime
from .tasks import task_group
from .world import Child, Exit, Host, Launch, Problem, Transport

__all__ = [
    "FILES",
    "Actor",
    "Address",
    "BadMessage",
    "Bulk",
    "Child",
    "ChildDied",
    "Context",
    "Done",
    "Endpoints",
    "Epoch",
    "Exit",
    "Fatal",
    "Host",
    "Launch",
    "Message",
    "MessageTooLarge",
    "NoReply",
    "Problem",
    "Record",
    "Refused",
    "Request",
    "Runtime",
    "Subscribed",
    "Transport",
    "Unavailable",
    "WakingClock",
    "handles",
    "host_and_port",
    "pack",
    "task_group",
    "unpack",
]
