"""Works out who a caller is, and what the config as it stands now lets it hand on."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from evex.core.capabilities import Capability
from evex.core.errors import EvexError
from evex.core.grants import Follower, Grant, Main, narrow
from evex.core.missions import HOST, LOCAL, OPENHANDS, Child
from evex.core.sandbox import Sandbox, lowest
from evex.missions.roster import Roster
from evex.settings import CurrentSettings

_HOST_IS_READ_ONLY = (
    "This needs workspace-write, and you yourself run as read-only. Ask for no more than that, or have the user raise "
    "your sandbox or set policy.aboveHostSandbox."
)
_DEPUTY_IS_READ_ONLY = (
    "Your own Mission has no allowed_mutations, or your Main is read-only. Choose a role that does not write."
)


@dataclass(frozen=True, kw_only=True)
class Mains:
    settings: CurrentSettings
    roster: Roster
    providers: Collection[str]
    local_agents: Callable[[], Sequence[str]]

    def of_host(self, project: str, follower: Follower, own_sandbox: Sandbox) -> Main:
        return Main(id=project, root_id=project, inbox=HOST, grant=self._grant_of_host(own_sandbox), follower=follower)

    async def of_capability(self, capability: Capability) -> Main:
        if capability.child_id is None:
            grant = self._grant_of_conversation()
            return Main(id=capability.main_id, root_id=capability.root_id, inbox=OPENHANDS, grant=grant)
        deputy = await self.roster.holder(capability)
        return Main(id=deputy.id, root_id=deputy.root_id, inbox=deputy.provider, grant=self._grant_of_deputy(deputy))

    async def require_in_force(self, child: Child) -> None:
        """Refuse another turn to a Child that its Main could not create now."""
        if not child.has_deputy_as_main:
            grant = self._grant_above(child)
        elif deputy := await self.roster.get(child.root_id, child.main_id):
            grant = self._grant_of_deputy(deputy)
        else:
            raise EvexError("UNKNOWN_CHILD", "The deputy that created this Child is gone. Create a new Child.")
        narrow(child.as_request, grant)

    def _grant_above(self, child: Child) -> Grant:
        return self._grant_of_host("full-access") if child.main_is_local else self._grant_of_conversation()

    def _grant_of_host(self, own_sandbox: Sandbox) -> Grant:
        policy = self.settings().policy
        own_sandbox = "full-access" if policy.above_host_sandbox else own_sandbox
        return Grant(
            agents=self._local() | self._remote(),
            ceiling=lowest(policy.sandbox_ceiling, own_sandbox),
            why_read_only=_HOST_IS_READ_ONLY if own_sandbox == "read-only" else None,
            is_local=True,
            inputs=None,
        )

    def _grant_of_conversation(self) -> Grant:
        ceiling = self.settings().openhands.local_children
        return Grant(agents=self._remote() | (self._local() if ceiling else {}), ceiling=ceiling)

    def _grant_of_deputy(self, deputy: Child) -> Grant:
        # A deputy on OpenHands is an OpenHands Main, whoever created it.
        is_local = deputy.main_is_local and deputy.provider == LOCAL
        ceilings = [deputy.ceiling, self._grant_above(deputy).ceiling]
        if not is_local:
            ceilings.append(self._grant_of_conversation().ceiling)
        ceiling = lowest(*filter(None, ceilings)) if all(ceilings) else None
        agents = self._remote() | (self._local() if ceiling else {})
        main_is_read_only = deputy.main_is_local and deputy.ceiling == "read-only"
        # Words cannot be compared, so the Child is told its deputy's as well as its own.
        bounds = [f"Change nothing beyond this: {'; '.join(deputy.allowed_mutations)}"]
        return Grant(
            agents=dict(sorted(agents.items(), key=lambda entry: entry[0] != deputy.agent)),
            ceiling=ceiling,
            why_read_only=_DEPUTY_IS_READ_ONLY if main_is_read_only or not deputy.allowed_mutations else None,
            is_local=is_local,
            inputs=deputy.inputs,
            may_create_deputies=False,
            project=deputy.worktree.project,
            paths=deputy.allowed_paths,
            prohibitions=(*deputy.prohibitions, *(bounds if deputy.allowed_mutations else ())),
            checks=deputy.checks,
        )

    def _local(self) -> dict[str, str]:
        return dict.fromkeys(self.local_agents(), LOCAL)

    def _remote(self) -> dict[str, str]:
        return {OPENHANDS: OPENHANDS} if OPENHANDS in self.providers else {}
