"""The objects of Missions, on whichever Providers the settings turn on."""

from collections.abc import Callable

from evex.core.missions import HOST, LOCAL, OPENHANDS
from evex.core.ports import Inbox, Provider
from evex.missions.authority import Authority
from evex.missions.control import Control
from evex.missions.courier import Courier
from evex.missions.creation import Creation
from evex.missions.endings import TurnEndings
from evex.missions.inspector import Inspector
from evex.missions.launcher import Launcher
from evex.missions.mains import Mains
from evex.missions.overview import Overview
from evex.missions.questions import Questions
from evex.missions.recovery import Recovery
from evex.missions.roster import Roster
from evex.missions.service import Missions
from evex.missions.spool import Spool
from evex.missions.statuses import Statuses
from evex.missions.supervisor import Supervisor
from evex.missions.task_keys import TaskKeys
from evex.providers.local.inbox import HostInbox
from evex.providers.local.provider import LocalChildren
from evex.service.local import Local
from evex.settings import CurrentSettings
from evex.worktrees import Worktrees


def build_missions(
    settings: CurrentSettings,
    *,
    url: Callable[[], str],
    control: Control,
    authority: Authority,
    worktrees: Worktrees,
    local: Local | None,
    remote: Provider | None,
    remote_inbox: Inbox | None,
) -> Missions:
    providers: dict[str, Provider] = {OPENHANDS: remote} if remote else {}
    if local:
        providers[LOCAL] = LocalChildren(settings, local.database, local.sessions, worktrees)
    inboxes: dict[str, Inbox] = dict(providers)
    if remote_inbox:
        inboxes[OPENHANDS] = remote_inbox
    if local:
        inboxes[HOST] = HostInbox(local.database, local.events)

    roster, questions = Roster(control), Questions(control)
    orders, outbox = Spool(control, "orders"), Spool(control, "outbox")
    keys = TaskKeys(control=control, roster=roster, orders=orders)
    mains = Mains(
        settings=settings,
        roster=roster,
        providers=providers,
        local_agents=lambda: local.sessions.agents.local if local else [],
    )
    statuses = Statuses(providers=providers, roster=roster, orders=orders, outbox=outbox, authority=authority)
    inspector = Inspector(worktrees, providers, authority, roster)
    courier = Courier(
        control=control,
        roster=roster,
        questions=questions,
        inspector=inspector,
        inboxes=inboxes,
        outbox=outbox,
        orders=orders,
    )
    endings = TurnEndings(
        providers=providers, roster=roster, orders=orders, courier=courier, inspector=inspector, statuses=statuses
    )
    launcher = Launcher(
        settings=settings,
        providers=providers,
        roster=roster,
        authority=authority,
        mains=mains,
        questions=questions,
        orders=orders,
        inspector=inspector,
        courier=courier,
        endings=endings,
    )
    supervisor = Supervisor(
        control=control,
        providers=providers,
        roster=roster,
        authority=authority,
        orders=orders,
        outbox=outbox,
        inspector=inspector,
        courier=courier,
        endings=endings,
        launcher=launcher,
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
        control=control,
        providers=providers,
        inboxes=inboxes,
        roster=roster,
        authority=authority,
        courier=courier,
        supervisor=supervisor,
        orders=orders,
        outbox=outbox,
    )
    missions = Missions(
        url=url,
        control=control,
        providers=providers,
        worktrees=worktrees,
        authority=authority,
        roster=roster,
        orders=orders,
        mains=mains,
        keys=keys,
        questions=questions,
        statuses=statuses,
        overview=Overview(statuses, inboxes, courier.faults),
        creation=creation,
        courier=courier,
        supervisor=supervisor,
        recovery=recovery,
    )
    if local:
        local.news.sources.append(missions.pending)
        missions.changed.connect(lambda child: local.events.wake())
    return missions
