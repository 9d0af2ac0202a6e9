"""Reads and changes the settings."""

from ...bus import Actor, Context, Done, handles
from ..replica import Replica
from .messages import ChangeSetting, ReadSettings, SettingValues
from .table import SettingTable


class Settings(Actor):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self._replica = Replica(ctx, SettingTable)

    @handles(ChangeSetting)
    async def _change(self, request: ChangeSetting) -> Done:
        self._replica.state.check(request.change)
        await self._replica.record(request.change)
        # Changes that were ahead of it in the log may have filled the table.
        self._replica.state.check(request.change)
        return Done()

    @handles(ReadSettings)
    async def _read(self, _: ReadSettings) -> SettingValues:
        await self._replica.confirm()
        return SettingValues(self._replica.state.values)
