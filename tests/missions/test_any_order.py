"""Mains, Children, deputies and a person act in any order, with restarts and jumps of the clock between.

The judge knows only what the stand-in agents did, and what the hosts and deputies were given.
"""

import asyncio
import itertools
import logging
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from evex.core.errors import EvexError
from evex.missions import states, supervisor
from tests.rigs.missions import World

picks = st.integers(0, 11)
keys = st.sampled_from(["review", "fix"])
agents = st.sampled_from(["codex", "openhands"])
EXPECTED = {"TASK_KEY_REUSED", "UNKNOWN_CHILD", "CHILD_IN_USE", "ALREADY_ANSWERED", "CHILD_EXPIRED"}
EXPECTED |= {"CAPABILITY_EXPIRED"}


def pick(choices, number):
    return choices[number % len(choices)]


class Moves(logging.Handler):
    def __init__(self):
        super().__init__()
        self.by_child = defaultdict(list)

    def emit(self, record):
        self.by_child[record.child_id].append(record.state)


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.runner, self.moves = tempfile.TemporaryDirectory(), asyncio.Runner(), Moves()
        supervisor.log.addHandler(self.moves)
        supervisor.log.setLevel(logging.DEBUG)
        self.world = World(Path(self.folder.name).resolve(), limits={"maxConcurrentTurns": 3})
        self.runner.run(self.world.__aenter__())
        self.hosts, self.numbers = [self.world.host, self.world.connect()], itertools.count()
        self.asker = {}  # for each of the hosts' Children, the host that last set it to work
        self.parent, self.deputies, self.canceled = {}, set(), set()
        self.reports, self.last_words, self.resumes = [], [], defaultdict(set)
        self.reported = set()  # the turns that have

    def step(self, action):
        """Returns None for a refusal that its caller has earned."""

        async def run():
            try:
                return await action
            except EvexError as error:
                if error.code not in EXPECTED:
                    raise
            finally:
                await self.world.quiet()

        return self.runner.run(run())

    @initialize(agent=agents)
    def begin(self, agent):
        self.create(0, "fix", "deputy", agent, "One")

    @rule(host=picks, key=keys, role=st.sampled_from(["waiter", "deputy"]), agent=agents, task=st.sampled_from("AB"))
    def create(self, host, key, role, agent, task):
        caller = pick(self.hosts, host)
        if (reply := self.step(caller.create(key, role, agent=agent, task=task))) and reply["created"]:
            self.asker[reply["child_id"]] = caller
            self.deputies |= {reply["child_id"]} if role == "deputy" else set()

    @precondition(lambda self: any(turn.child_id in self.deputies for turn in self.world.running()))
    @rule(number=picks)
    def hand_out(self, number):
        turn = pick([turn for turn in self.world.running() if turn.child_id in self.deputies], number)
        if reply := self.step(turn.create(f"part-{next(self.numbers)}")):
            self.parent[reply["child_id"]] = turn.child_id

    @precondition(lambda self: self.world.running())
    @rule(number=picks, kind=st.sampled_from(["RESULT", "NEEDS_INPUT"]))
    def report(self, number, kind):
        turn, key = pick(self.world.running(), number), f"report-{next(self.numbers)}"
        if self.step(turn.report(key, kind)):
            self.reports.append((turn.child_id, key, self.asker.get(turn.child_id)))
            self.reported.add(turn)

    @precondition(lambda self: self.world.running())
    @rule(number=picks, fails=st.sampled_from([False, False, False, True]))
    def end(self, number, fails):
        turn, words = pick(self.world.running(), number), f"words-{next(self.numbers)}"
        turn.fail() if fails else turn.end(words)
        if not fails:
            self.last_words.append((turn, words))
        self.step(asyncio.sleep(0))

    @rule(host=picks, key=keys)
    def resume(self, host, key):
        caller, message_key = pick(self.hosts, host), f"resume-{next(self.numbers)}"
        if reply := self.step(caller.resume(key, message_key)):
            self.asker[reply["child_id"]] = caller
            self.canceled.discard(reply["child_id"])
            self.resumes[reply["child_id"]].add(message_key)

    @precondition(lambda self: self.reports)
    @rule(number=picks)
    def answer_as_a_person(self, number):
        async def answer():
            missions = self.world.service.missions
            asking = await missions.questions.open_ids() & self.asker.keys() - self.canceled
            if children := [one.child for one in await missions.statuses.of_all() if one.child.id in asking]:
                await missions.resume_for_person(pick(children, number), f"click-{next(self.numbers)}", {})

        self.step(answer())

    @rule(host=picks, key=keys)
    def cancel(self, host, key):
        if reply := self.step(pick(self.hosts, host).cancel(key)):
            stopped = {reply["child_id"], *(one for one, above in self.parent.items() if above == reply["child_id"])}
            self.canceled |= stopped
            self.resumes.pop(reply["child_id"], None)

    @rule(days=st.sampled_from([0, 0, 0, 9]))
    def restart(self, days):
        self.world.jump(days=days)
        self.step(self.world.restart(*self.hosts))

    @rule(host=picks)
    def listen(self, host):
        caller = pick(self.hosts, host)
        self.step(caller.news())
        for row in self.step(caller.call("list_children"))["children"]:
            runs = bool(self.world.running(row["child_id"]))
            assert not (runs and row["child_id"] in self.canceled)
            assert (row["status"] == "canceled") == (row["child_id"] in self.canceled)
            assert (
                row["status"] == "running" if runs else row["status"] != "running" or row["child_id"] in self.deputies
            )

    def teardown(self):
        try:
            while self.world.running():
                self.end(0, False)
            for host in range(2):
                self.listen(host)
                assert self.step(self.hosts[host].call("wait", wait_sec=0))["pending"] == []
            self.judge()
        finally:
            self.runner.run(self.world.__aexit__())
            supervisor.log.removeHandler(self.moves)
            supervisor.log.setLevel(logging.NOTSET)
            self.runner.close()
            self.folder.cleanup()

    def judge(self):
        read = [message for turn in self.world.turns for message in turn.messages]
        heard = [message for host in self.hosts for message in host.heard]
        assert all(count == 1 for count in Counter(one["message_id"] for one in [*read, *heard]).values())

        for child_id, key, host in self.reports:
            if host:
                assert key in [message["message_key"] for message in host.heard]
            elif self.has_read_all(self.parent[child_id]):
                assert key in [message["message_key"] for message in read]

        woken = [message.get("terminal_response") for message in [*heard, *read]]
        for turn, words in self.last_words:
            is_last = turn is self.world.turns_of(turn.child_id)[-1] and turn.child_id not in self.canceled
            if turn in self.reported:
                assert words not in woken
            elif turn.child_id in self.parent:
                assert words in woken or not self.has_read_all(self.parent[turn.child_id])
            elif turn.child_id not in self.deputies or is_last:
                assert words in woken

        for message_keys in self.resumes.values():
            assert message_keys <= {message["message_key"] for message in read}

        leads_to = {state.name: {state.name, "canceling", *state.leads_to} for state in states.STATES}
        for before_turn in ("starting", "resuming"):  # a turn can end before anyone has looked at it
            leads_to[before_turn] |= leads_to["running"]
        for seen in self.moves.by_child.values():
            assert [(one, then) for one, then in itertools.pairwise(seen) if then not in leads_to[one]] == []

    def has_read_all(self, deputy):
        """One that failed or was canceled reads its mail only when it is resumed."""
        ending = self.world.turns_of(deputy)[-1].ending
        return not (deputy in self.canceled or ending.cancelled() or ending.exception())


@pytest.mark.slow
class TestAnyOrder(AnyOrder.TestCase):
    # Shrinking would take minutes.
    settings = settings(
        phases=[Phase.generate], max_examples=20, stateful_step_count=30, suppress_health_check=list(HealthCheck)
    )
