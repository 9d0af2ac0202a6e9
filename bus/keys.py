"""The cluster key, and how sockets are locked with it.

The key is one CURVE key pair that every member holds, and uses both as server and as client.
"""

import struct
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import zmq
from zmq.utils import z85

Socket = zmq.Socket[bytes]

AUTHENTICATOR_ENDPOINT = "inproc://zeromq.zap.01"


@dataclass(frozen=True)
class ClusterKey:
    secret: bytes = field(repr=False)  # Z85

    @classmethod
    def generate(cls) -> Self:
        return cls(zmq.curve_keypair()[1])

    @classmethod
    def parse(cls, text: str) -> Self:
        with suppress(KeyError, struct.error):
            if len(z85.decode(text)) == 32:
                return cls(text.encode())
        raise ValueError("not a key")

    @cached_property
    def public(self) -> bytes:
        return zmq.curve_public(self.secret)

    def lock_listener(self, socket: Socket) -> None:
        socket.curve_server = True
        socket.curve_secretkey = self.secret
        # Without both of these, any key gets in while no authenticator is running.
        socket.zap_domain = b"shoal"
        socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)

    def lock_dialler(self, socket: Socket) -> None:
        socket.curve_serverkey = self.public
        socket.curve_publickey = self.public
        socket.curve_secretkey = self.secret

    def authenticate(self, request: list[bytes]) -> list[bytes]:
        """Answer a ZAP request (ZeroMQ RFC 27). Raising here would hang the next handshake."""
        admitted = request[5:] == [b"CURVE", z85.decode(self.public)]
        status = b"200" if admitted else b"400"
        return [b"1.0", b"".join(request[1:2]), status, b"", b"", b""]
