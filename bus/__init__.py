"""How actors talk: messages, sockets, keys and the actor runtime. Internal to Shoal.

An actor reaches the world only through its `Context`. Behind every context stands a `Runtime`,
made of a `Transport` (the network) and a `Host` (the clock, threads and child processes).
`zeromq.py` and `machine.py` are the real pair; a simulator supplies its own.

Any message may be lost, late or duplicated, so `ask` repeats and handlers are idempotent.
"""

from .actor import Actor, handles
from .codec import pack, unpack
from .context import Context
from .errors import BadMessage, ChildDied, Fatal, MessageTooLarge, NoReply, Refused
from .message import Address, Bulk, Done, Message, Record, Request, Subscribed
from .runtime import Runtime
from .world import Child, Exit, Host, Launch, Transport

__all__ = [
    "Actor",
    "Address",
    "BadMessage",
    "Bulk",
    "Child",
    "ChildDied",
    "Context",
    "Done",
    "Exit",
    "Fatal",
    "Host",
    "Launch",
    "Message",
    "MessageTooLarge",
    "NoReply",
    "Record",
    "Refused",
    "Request",
    "Runtime",
    "Subscribed",
    "Transport",
    "handles",
    "pack",
    "unpack",
]
