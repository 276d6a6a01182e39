"""The objects of Missions, on whichever Providers the settings turn on."""

from collections.abc import Callable

from evex.agents.registry import Agents
from evex.core.missions import HOST, LOCAL, OPENHANDS
from evex.core.ports import Inbox, Provider
from evex.inbox.projects import ProjectInbox
from evex.missions.checkouts import ChildCheckouts
from evex.missions.creation import Creation
from evex.missions.endings import TurnEndings
from evex.missions.local.provider import LocalChildren
from evex.missions.mains import Mains
from evex.missions.overview import Overview
from evex.missions.questions import Questions
from evex.missions.queue import MessageQueue
from evex.missions.recovery import Recovery
from evex.missions.sender import Sender
from evex.missions.service import Missions
from evex.missions.signed_files import SignedFiles
from evex.missions.starter import Starter
from evex.missions.statuses import Statuses
from evex.missions.store import ChildStore
from evex.missions.supervisor import Supervisor
from evex.missions.task_keys import TaskKeys
from evex.missions.tokens import Tokens
from evex.settings import CurrentSettings
from evex.wiring.local import Local
from evex.worktrees.service import Worktrees


def build_missions(
    settings: CurrentSettings,
    *,
    url: Callable[[], str],
    files: SignedFiles,
    tokens: Tokens,
    worktrees: Worktrees,
    agents: Agents,
    local: Local | None,
    remote: Provider | None,
    remote_inbox: Inbox | None,
) -> Missions:
    providers: dict[str, Provider] = {OPENHANDS: remote} if remote else {}
    if local:
        providers[LOCAL] = LocalChildren(settings, local.database, local.turns, worktrees)
    inboxes: dict[str, Inbox] = dict(providers)
    if remote_inbox:
        inboxes[OPENHANDS] = remote_inbox
    if local:
        inboxes[HOST] = ProjectInbox(local.database, local.events)

    store, questions = ChildStore(files), Questions(files)
    orders, outbox = MessageQueue(files, "orders"), MessageQueue(files, "outbox")
    keys = TaskKeys(files=files, store=store, orders=orders)
    mains = Mains(
        settings=settings,
        store=store,
        providers=providers,
        agents=agents,
        follower_of=local.follower_of if local else None,
    )
    statuses = Statuses(providers=providers, store=store, orders=orders, outbox=outbox, tokens=tokens)
    checkouts = ChildCheckouts(worktrees, providers, tokens, store)
    sender = Sender(
        files=files,
        store=store,
        questions=questions,
        checkouts=checkouts,
        inboxes=inboxes,
        outbox=outbox,
        orders=orders,
    )
    endings = TurnEndings(
        providers=providers, store=store, orders=orders, sender=sender, checkouts=checkouts, statuses=statuses
    )
    starter = Starter(
        settings=settings,
        providers=providers,
        store=store,
        tokens=tokens,
        mains=mains,
        questions=questions,
        orders=orders,
        checkouts=checkouts,
        sender=sender,
        endings=endings,
    )
    supervisor = Supervisor(
        files=files,
        providers=providers,
        store=store,
        tokens=tokens,
        orders=orders,
        outbox=outbox,
        checkouts=checkouts,
        sender=sender,
        endings=endings,
        starter=starter,
    )
    creation = Creation(
        settings=settings,
        providers=providers,
        inboxes=inboxes,
        worktrees=worktrees,
        keys=keys,
        statuses=statuses,
        questions=questions,
    )
    recovery = Recovery(
        files=files,
        providers=providers,
        inboxes=inboxes,
        store=store,
        tokens=tokens,
        sender=sender,
        supervisor=supervisor,
        orders=orders,
        outbox=outbox,
    )
    missions = Missions(
        url=url,
        files=files,
        providers=providers,
        worktrees=worktrees,
        tokens=tokens,
        store=store,
        orders=orders,
        mains=mains,
        keys=keys,
        questions=questions,
        statuses=statuses,
        overview=Overview(statuses, inboxes, sender.faults),
        creation=creation,
        sender=sender,
        supervisor=supervisor,
        recovery=recovery,
    )
    if local:
        local.inbox.sources.append(missions.pending)
        missions.changed.connect(lambda child: local.events.wake())
    return missions
