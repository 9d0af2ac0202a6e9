"""Keys, and how sockets are locked with them.

The cluster key is one CURVE key pair that every full node holds, and uses both as server and as
client. A federated site and a pilot's allocation each hold a pair of their own instead, together
with the public half of the cluster key. Public keys are passed around as Z85 text.
"""

import hmac
import struct
from contextlib import suppress
from functools import lru_cache
from typing import Literal, Self

import zmq
from zmq.utils import z85

from .message import Record

Socket = zmq.Socket[bytes]
Role = Literal["cluster", "allocation", "site"]

KEY_BYTES = 32
# In a routing id, this separates the peer's name from the proof that follows it.
NAME_END = b"\0"
PROOF_BYTES = 16


class KeyHolder(Record, frozen=True):
    """Whom a key was made for."""

    role: Role
    # A site's name, or an allocation's tag.
    name: str = ""
    public_key: str = ""

    def may_use_name(self, peer: str) -> bool:
        """A site may call itself only NAME, and its children and commands NAME.SOMETHING."""
        return self.role != "site" or peer.partition(".")[0] == self.name


CLUSTER = KeyHolder("cluster")


class ClusterKey(Record, frozen=True):
    """A secret key that opens a cluster: the cluster's own, or a site's or an allocation's."""

    secret: bytes  # Z85
    role: Role = "cluster"
    name: str = ""
    # The cluster's public key. It is empty in the cluster's own key, which implies it.
    issuer: str = ""

    def __repr__(self) -> str:
        return f"ClusterKey({self.role} {self.public})"

    @classmethod
    def generate(cls) -> Self:
        return cls(zmq.curve_keypair()[1])

    @property
    def public(self) -> str:
        return _public_key(self.secret)

    @property
    def cluster_public(self) -> str:
        return self.issuer or self.public

    @property
    def endpoint_key(self) -> str:
        """The value of `Endpoints.key` for a listener that has this key."""
        return self.public if self.issuer else ""

    def for_site(self, name: str) -> "ClusterKey":
        return ClusterKey(self.generate().secret, "site", name, self.cluster_public)

    def for_allocation(self, tag: str) -> "ClusterKey":
        """Derive an allocation's key.

        Every node derives the same one, so it is never stored or sent.
        """
        secret = hmac.digest(self.secret, f"allocation {tag}".encode(), "sha256")
        return ClusterKey(z85.encode(secret), "allocation", tag, self.cluster_public)

    def routing_id(self, peer: str, server_key: str) -> bytes:
        """What a holder of this key calls itself when it dials the holder of `server_key`.

        ZeroMQ gives a connection whichever routing id it asks for, and with it the messages for
        that id. The proof after the name keeps the holder of another key from guessing one.
        """
        name = peer.encode(errors="surrogateescape")
        proof = hmac.digest(self.secret, b"route %s %s" % (server_key.encode(), name), "sha256")
        return name + NAME_END + proof[:PROOF_BYTES]

    def lock_listener(self, socket: Socket, domain: bytes) -> None:
        socket.curve_server = True
        socket.curve_secretkey = self.secret
        # Without both of these, any key gets in while no authenticator is running.
        socket.zap_domain = domain
        socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)

    def lock_dialler(self, socket: Socket, server_key: str = "") -> None:
        """Encrypt an outgoing socket.

        Without `server_key`, the listener must hold the cluster key.
        """
        socket.curve_serverkey = (server_key or self.cluster_public).encode()
        socket.curve_publickey = self.public.encode()
        socket.curve_secretkey = self.secret


def is_key(text: str) -> bool:
    """Whether this is the Z85 text of a secret or a public key."""
    with suppress(KeyError, ValueError, struct.error):
        return len(z85.decode(text)) == KEY_BYTES
    return False


def peer_of(routing_id: bytes) -> str:
    return routing_id.partition(NAME_END)[0].decode(errors="surrogateescape")


@lru_cache(maxsize=4096)
def _public_key(secret: bytes) -> str:
    return zmq.curve_public(secret).decode()
