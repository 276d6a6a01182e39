from dataclasses import dataclass

from evex.core.grants import Hearer
from evex.core.host import Host
from evex.sessions.news import News
from evex.sessions.providers import HostsProviders


@dataclass(frozen=True)
class HostFollower:
    """A connected host, as the work that it starts knows it."""

    host: Host
    news: News
    providers: HostsProviders

    @property
    def id(self) -> str:
        return self.host.connection_id

    async def follow(self, subject: str) -> None:
        await self.news.follow(self.host, subject)
        await self.providers.choose(await self.news.project(self.host), self.host.provider_variables)

    async def hearer_of(self, subject: str) -> Hearer:
        return await self.news.hearer_of(self.host, subject)

    async def has_unread(self, subject: str) -> bool:
        return await self.news.has_unread(self.host, subject)
