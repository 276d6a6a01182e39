from dataclasses import dataclass

from evex.core.grants import Hearer
from evex.core.host import Host
from evex.inbox.hosts import HostInbox
from evex.turns.providers import HostsProviders


@dataclass(frozen=True)
class HostFollower:
    """A connected host, as the work that it starts knows it."""

    host: Host
    inbox: HostInbox
    providers: HostsProviders

    @property
    def id(self) -> str:
        return self.host.connection_id

    async def project(self) -> str:
        return await self.inbox.project(self.host)

    async def follow(self, subject: str) -> None:
        await self.inbox.follow(self.host, subject)
        await self.providers.choose(await self.project(), self.host.provider_variables)

    async def hearer_of(self, subject: str) -> Hearer:
        return await self.inbox.hearer_of(self.host, subject)

    async def has_unread(self, subject: str) -> bool:
        return await self.inbox.has_unread(self.host, subject)
