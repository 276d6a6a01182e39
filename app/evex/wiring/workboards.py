"""The objects behind workboards and recommendations."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from evex.recommendations.service import Recommendations
from evex.recommendations.tools import RecommendationTools
from evex.settings import CurrentSettings
from evex.wiring.local import Local
from evex.workboards.service import Workboards
from evex.workboards.tools import WorkboardTools
from evex.worktrees.service import Worktrees


class Planning:
    """Enter `running()` inside that of `local`."""

    def __init__(self, settings: CurrentSettings, local: Local, worktrees: Worktrees) -> None:
        self.boards = Workboards(settings, local.turns, worktrees, local.database, local.events)
        self.recommendations = Recommendations(settings, local.turns, local.remote, local.database, local.events)
        self.tools = [
            *WorkboardTools(settings, self.boards, local.inbox).table(),
            *RecommendationTools(settings, self.recommendations, local.inbox, local.approval_tools).table(),
        ]
        local.inbox.sources += [self.boards.store.working, self.recommendations.pending]

    @property
    def busy(self) -> bool:
        return self.boards.scheduler.busy or self.recommendations.busy

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.boards.scheduler.running(), self.recommendations.running():
            yield
