"""Tells the nodes that have a role in a training what that role is."""

from msgspec.structs import replace

from shoal.actors.membership.messages import MEMBERSHIP, ListMembers, Member
from shoal.bus import Address, Bulk, Context

from .formats.plan import ClientPlan, EdgePlan, TrainingPlan
from .wire import CLIENTS, EDGES, AssignRole, RoleConfig, key_of


class RoleBroadcaster:
    def __init__(self, ctx: Context, job: str, plan: TrainingPlan) -> None:
        self._ctx, self._job, self.plan = ctx, job, plan
        self._members: dict[str, Member] = {}
        self._version_tag = 0

    async def broadcast(self) -> None:
        view = await self._ctx.ask(self._ctx.local(MEMBERSHIP), ListMembers())
        nodes = set(self.nodes())
        self._members = {member.name: member for member in view.members if member.name in nodes}
        facts = sorted(
            (member.name, member.endpoints, member.intent) for member in self._members.values()
        )
        self._version_tag = key_of([len(self.plan.edges), facts])
        self._tell_all()

    def withdraw(self) -> None:
        """Tell the nodes that their roles are void. Each then asks the leader for a new one."""
        self._version_tag = 0
        self._tell_all()

    def role_config(self, node: str) -> RoleConfig:
        member = self._members.get(node)
        if member and member.intent:
            return RoleConfig(self._version_tag, None)
        edges = {
            name: _part_of(node, edge)
            for name, edge in self.plan.edges.items()
            if node in (edge.node, *(client.node for client in edge.clients.values()))
        }
        if not edges:
            return RoleConfig(self._version_tag, None)
        known = filter(None, (self._members.get(edge.node) for edge in edges.values()))
        places = {
            member.name: (member.endpoints, member.is_guest)
            for member in known
            if member.name != node and member.endpoints.messages
        }
        return RoleConfig(self._version_tag, Bulk(replace(self.plan, edges=edges).encode()), places)

    def nodes(self) -> list[str]:
        return sorted({address.peer for address in self._addresses()})

    def _addresses(self) -> list[Address]:
        edges = self.plan.edges.values()
        clients = (
            Address(client.node, CLIENTS) for edge in edges for client in edge.clients.values()
        )
        return [*dict.fromkeys([*(Address(edge.node, EDGES) for edge in edges), *clients])]

    def _tell_all(self) -> None:
        for address in self._addresses():
            if address.peer in self._members:
                self._ctx.tell(address, AssignRole(self._job, self._version_tag))


def _part_of(node: str, edge: EdgePlan) -> EdgePlan:
    """The part of an edge's plan that `node` may see.

    That is its own clients. The edge's node also gets the other clients, without their data paths.
    """
    own = {name: client for name, client in edge.clients.items() if client.node == node}
    if edge.node != node:
        return EdgePlan(edge.node, own, settings=edge.settings)
    everyone = {name: ClientPlan(client.node, data="") for name, client in edge.clients.items()}
    return replace(edge, clients=everyone | own)
