"""The state machine for settings. The same log entries always give the same table."""

import re
from collections import OrderedDict
from collections.abc import Iterator

from shoal.bus import Message, Refused

from .departures import DepartureTable
from .messages import (
    COLLECT,
    DEFAULT_REPLICAS,
    MAX_REPLICAS,
    REPAIR_RATE,
    REPLICAS,
    SCRUB_RATE,
    SHARE,
    NodeLeft,
    NodeRejoined,
    SettingChanged,
    SiteInvited,
    SiteRevoked,
)
from .sites import SiteTable

_NUMBER = r"[0-9]{1,6}(\.[0-9]{1,6})?"
# For each setting: its default, the pattern of a valid value, and that pattern in words.
KNOWN = {
    COLLECT: ("true", "true|false", "true or false"),
    REPAIR_RATE: ("100", f"(?=.*[1-9]){_NUMBER}", "a number above 0"),
    REPLICAS: (
        str(DEFAULT_REPLICAS),
        f"[1-{MAX_REPLICAS}]",
        f"a whole number from 1 to {MAX_REPLICAS}",
    ),
    SCRUB_RATE: ("4", _NUMBER, "a number; 0 turns the scrub off"),
    SHARE: ("rate", "rate|time", "rate or time"),
}
# Free text, for whoever runs the cluster.
NOTE_KEY = re.compile(r"note\.[\w.-]{1,60}")
MAX_NOTES = 1000
MAX_VALUE_BYTES = 500
# How many changes are remembered in order to ignore their repeats: seconds of the log's full rate.
REMEMBERED_TOKENS = 20_000


class TokensSaved(Message, frozen=True):
    """In snapshots: the tokens of the latest changes."""

    tokens: tuple[int, ...]


class SettingTable:
    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._tokens: OrderedDict[int, None] = OrderedDict()
        self.sites = SiteTable()
        self.departures = DepartureTable()

    @property
    def values(self) -> dict[str, str]:
        return {key: default for key, (default, *_) in KNOWN.items()} | self._values

    def check(self, change: SettingChanged) -> None:
        """Raise `Refused` if the key is unknown, the value is invalid or the table is full."""
        key, value = change.key, change.value
        if not isinstance(value, str | None):
            raise Refused(f"a setting's value is a str, so write {str(value)[:80]!r}")
        if key in KNOWN:
            _, pattern, rule = KNOWN[key]
            if value is not None and not re.fullmatch(pattern, value):
                raise Refused(f"{key} must be {rule}")
        elif not NOTE_KEY.fullmatch(key):
            raise Refused(
                f"there is no setting {key[:80]!r}; there are {', '.join(KNOWN)} and note.NAME"
            )
        elif value is not None and re.search("[\ud800-\udfff]", value):
            raise Refused(f"the value of {key} is not UTF-8")
        elif value is not None and len(value.encode()) > MAX_VALUE_BYTES:
            raise Refused(f"the value of {key} is over {MAX_VALUE_BYTES} bytes")
        elif value is not None and change.token not in self._tokens and not self._has_room(key):
            raise Refused(f"there are {MAX_NOTES:,} settings already; remove a note first")

    def apply(self, entry: Message) -> None:
        match entry:
            case SettingChanged(key, None, token) if token not in self._tokens:
                self._values.pop(key, None)
                self._remember(token)
            case SettingChanged(key, str(value), token) if token not in self._tokens:
                if self._has_room(key):
                    self._values[key] = value
                    self._remember(token)
            case TokensSaved(tokens):
                self._tokens = OrderedDict.fromkeys(tokens)
            case SiteInvited() | SiteRevoked():
                self.sites.apply(entry)
            case NodeLeft() | NodeRejoined():
                self.departures.apply(entry)

    def save(self) -> Iterator[Message]:
        for number, (key, value) in enumerate(self._values.items()):
            yield SettingChanged(key, value, number)
        yield TokensSaved(tuple(self._tokens))
        yield from self.sites.save()
        yield from self.departures.save()

    def _has_room(self, key: str) -> bool:
        return key in self._values or key in KNOWN or len(self._values) < MAX_NOTES

    def _remember(self, token: int) -> None:
        self._tokens[token] = None
        if len(self._tokens) > REMEMBERED_TOKENS:
            self._tokens.popitem(last=False)
