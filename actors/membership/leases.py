"""The guests that the leader knows of. A new leader learns of them as they renew their leases."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from shoal.actors.monitoring.messages import emit_event
from shoal.bus import Context, Endpoints, Refused, Unavailable

from .event_text import describe_changes
from .messages import MAX_MEMBERS, Member

RENEW_S = 1.0
LEASE_S = 6.0
# A guest whose lease has run out is listed for this long.
FORGET_S = 600.0


class Leases:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._guests: dict[str, Member] = {}
        self._silence_s: dict[str, float] = {}
        # By name: a placeholder entry for each invited site, shown while it is not connected.
        self._sites: dict[str, Member] = {}

    def guests(self) -> Iterator[Member]:
        return iter((self._sites | self._guests).values())

    def set_sites(self, names: Iterable[str]) -> None:
        self._sites = {
            name: Member(name, "", Endpoints("", ""), "", is_guest=True, state="dead", is_site=True)
            for name in names
        }
        # Drop revoked sites, and guests whose name now belongs to a site.
        for name, guest in list(self._guests.items()):
            if guest.is_site != (name in self._sites):
                del self._guests[name], self._silence_s[name]

    def renew(self, guest: Member) -> None:
        if guest.is_site and guest.name not in self._sites:
            # It may retry, since a new leader learns of the invitations only after a moment.
            raise Unavailable(f"site {guest.name} is not invited")
        if not guest.is_site and guest.name in self._sites:
            raise Refused(f"the cluster already has a site named {guest.name}")
        if guest.name not in self._guests and len(self._guests) >= MAX_MEMBERS:
            raise Refused(f"the cluster has {MAX_MEMBERS} guests already")
        self._silence_s[guest.name] = 0.0
        self._update_and_announce(guest)

    def forget_guests(self) -> None:
        """They renew with the next leader, so their silence here would say nothing of them."""
        self._guests, self._silence_s = {}, {}

    def expire(self, elapsed_s: float) -> None:
        for name, guest in list(self._guests.items()):
            self._silence_s[name] += elapsed_s
            if self._silence_s[name] > FORGET_S:
                del self._guests[name], self._silence_s[name]
            elif self._silence_s[name] >= LEASE_S and guest.is_present:
                self._update_and_announce(replace(guest, state="dead"))

    def _update_and_announce(self, guest: Member) -> None:
        for text in describe_changes([(self._guests.get(guest.name), guest)]):
            emit_event(self._ctx, f"guest {text}")
        self._guests[guest.name] = guest
