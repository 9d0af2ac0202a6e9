"""The models that `model add` has named. Every voter keeps the table; only the leader answers."""

import asyncio
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from ...bus import Actor, Context, Done, Message, Refused, handles
from ..replica import Replica
from ..replication.messages import REGISTRAR, ReleaseBlobs, owners_under
from .messages import AddModel, ListModels, Registered, RemoveModel, Versions, model_owner

# So that a listing fits a message.
MAX_MODELS = MAX_VERSIONS = 500
REMEMBERED_TOKENS = 1000


class ModelAdded(Message, frozen=True):
    """A log entry, as are the next two. Their names and fields never change."""

    model: Registered


class ModelRemoved(Message, frozen=True):
    name: str
    token: int


class ModelTokensSaved(Message, frozen=True):
    tokens: tuple[int, ...]


class ModelTable:
    def __init__(self) -> None:
        # By name, in lower case.
        self.versions: dict[str, list[Registered]] = {}
        self._tokens: deque[int] = deque(maxlen=REMEMBERED_TOKENS)

    def apply(self, entry: Message) -> None:
        match entry:
            case ModelAdded(model) if model.token not in self._tokens:
                self._tokens.append(model.token)
                versions = self.versions.setdefault(model.name.lower(), [])
                versions.append(replace(model, version=len(versions) + 1))
            case ModelRemoved(name, token):
                if any(model.token == token for model in self.versions.get(name.lower(), ())):
                    del self.versions[name.lower()]
            case ModelTokensSaved(tokens):
                self._tokens = deque(tokens, REMEMBERED_TOKENS)

    def save(self) -> Iterator[Message]:
        yield from (ModelAdded(model) for versions in self.versions.values() for model in versions)
        yield ModelTokensSaved(tuple(self._tokens))


class Registry(Actor):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self._replica = Replica(ctx, ModelTable)
        self._releasing = asyncio.Lock()

    @handles(AddModel)
    async def _add(self, request: AddModel) -> Versions:
        await self._replica.confirm()
        model, table = request.model, self._replica.state.versions
        if len(table.get(model.name.lower(), ())) >= MAX_VERSIONS:
            raise Refused(f"{model.name} has {MAX_VERSIONS} versions; remove it, and add it anew")
        if len(table.keys() | {model.name.lower()}) > MAX_MODELS:
            raise Refused(f"there are {MAX_MODELS} models; remove one first")
        async with self._releasing:
            await self._replica.record(ModelAdded(model))
        if added := [it for it in table.get(model.name.lower(), ()) if it.token == model.token]:
            return Versions(tuple(added))
        raise Refused(f"{model.name} was removed meanwhile")

    @handles(ListModels)
    async def _list(self, request: ListModels) -> Versions:
        await self._replica.confirm()
        table = self._replica.state.versions
        if request.name is None:
            return Versions(tuple(table[name][-1] for name in sorted(table)))
        return Versions(tuple(table.get(request.name.lower(), ())))

    @handles(RemoveModel)
    async def _remove(self, request: RemoveModel) -> Done:
        await self._replica.record(ModelRemoved(request.name, request.token))
        async with self._releasing:
            if request.name.lower() not in self._replica.state.versions:
                owners = (owners_under(model_owner(request.name)),)
                await self.ctx.ask(self.ctx.local(REGISTRAR), ReleaseBlobs(owners))
        return Done()
