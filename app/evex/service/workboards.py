"""The objects behind workboards and recommendations."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from evex.service.local import Local
from evex.settings import CurrentSettings, Settings
from evex.tools.workboards import WorkboardTools
from evex.workboards import Workboards
from evex.workboards.names import folders_in_use, prefix
from evex.workboards.recommendations import Recommendations
from evex.workboards.store import board_ids, open_boards
from evex.worktrees import Worktrees


class Planning:
    """Enter `running()` inside that of `local`."""

    def __init__(self, settings: CurrentSettings, local: Local, worktrees: Worktrees) -> None:
        self.boards = Workboards(settings, local.sessions, worktrees, local.database, local.events)
        self.recommendations = Recommendations(settings, local.sessions, local.remote, local.database, local.events)
        self.tools = WorkboardTools(
            settings, self.boards, self.recommendations, local.news, local.approval_tools, local.sessions.providers
        ).table()
        local.news.sources += [self.boards.store.working, self.recommendations.pending]

    @property
    def busy(self) -> bool:
        return self.boards.scheduler.busy or self.recommendations.busy

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.boards.scheduler.running(), self.recommendations.running():
            yield


async def unfinished_worktrees(settings: Settings, present: Sequence[Path]) -> set[Path]:
    """The worktrees that boards still need, those of another `stateDir` included. No daemon has to be running."""

    def find() -> set[Path]:
        ours = tuple(f"{prefix(id)}-" for id in board_ids(settings.state_dir))
        paths = {path for path in present if path.name.startswith(prefix("")) and not path.name.startswith(ours)}
        delivery = settings.workspace_root / "delivery"
        for id, board in open_boards(settings.state_dir).items():
            paths.update(map(delivery.joinpath, folders_in_use(board)) if board else delivery.glob(f"{prefix(id)}-*"))
        return paths

    return await asyncio.to_thread(find)
