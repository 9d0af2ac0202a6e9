"""The guests that the leader knows of. A new leader learns of them as they renew their leases."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...bus import Context, Refused
from ..oversight.messages import note
from .messages import MAX_MEMBERS, Member
from .tidings import tidings

RENEW_S = 1.0
LEASE_S = 6.0
# A guest whose lease has run out is listed for this long.
FORGET_S = 600.0


class Leases:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._guests: dict[str, Member] = {}
        self._silence_s: dict[str, float] = {}

    def guests(self) -> Iterator[Member]:
        return iter(self._guests.values())

    def renew(self, guest: Member) -> None:
        if guest.name not in self._guests and len(self._guests) >= MAX_MEMBERS:
            raise Refused(f"the cluster has {MAX_MEMBERS} guests already")
        self._silence_s[guest.name] = 0.0
        self._change(guest)

    def expire(self, passed_s: float) -> None:
        for name, guest in list(self._guests.items()):
            self._silence_s[name] += passed_s
            if self._silence_s[name] > FORGET_S:
                del self._guests[name], self._silence_s[name]
            elif self._silence_s[name] >= LEASE_S and guest.is_present:
                self._change(replace(guest, state="dead"))

    def _change(self, guest: Member) -> None:
        for text in tidings([(self._guests.get(guest.name), guest)]):
            note(self._ctx, f"guest {text}")
        self._guests[guest.name] = guest
