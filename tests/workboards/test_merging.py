import asyncio
import subprocess

import pytest

from evex.cli.cleaning import unfinished_worktrees
from evex.core.errors import EvexError
from evex.worktrees.merges import Integration
from tests.rigs import until
from tests.rigs.boards import Boards, item, statuses, writer
from tests.rigs.local import processes_in
from tests.rigs.repos import commit, git, make_repository, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

CHECKS = {"sound": ["sh", "-c", "! ls broken"], "not-both": ["sh", "-c", "! ls left right"]}


@pytest.fixture
async def rig(tmp_path):
    async with Boards(tmp_path, checks=CHECKS).running() as rig:
        make_repository(rig.project)
        yield rig


def writing(rig, **attempts):
    """For each item, the files that each attempt writes; None deletes one."""

    def act(turn):
        if turn.step == "run" and turn.key in attempts:
            for name, text in attempts[turn.key][len(rig.asked("run", turn.key)) - 1].items():
                (turn.job.cwd / name).unlink() if text is None else write(turn.job.cwd, {name: text})

    return act


def files(rig, board):
    return set(git(rig.project, "diff", "--name-only", "main", board["integration"]["branch"]).split())


async def test_work_lands_in_order_and_the_users_checkout_is_left_alone(rig):
    start = git(rig.project, "rev-parse", "main")
    write(rig.project, {"README.md": "unsaved"})
    rig.act = writing(rig, a=[{"a.txt": "from a\n"}], b=[{"b.txt": "from b\n"}])
    await rig.create(writer("a"), writer("b", depends_on=["a"]), item("c", depends_on=["b"]), checks=["sound"])
    assert len(await unfinished_worktrees(rig.settings, [])) > 2

    board = await rig.run()

    assert set(statuses(board).values()) == {"accepted"}
    assert files(rig, board) == {"a.txt", "b.txt"}
    assert board["integration"]["edits_left_out"]
    assert (git(rig.project, "rev-parse", "main"), git(rig.project, "status", "--short")) == (start, "M README.md")
    (run,), (review,), (reader,) = rig.asked("run", "b"), rig.asked("review", "b"), rig.asked("run", "c")
    assert [turn.job.sandbox for turn in (run, review, reader)] == ["workspace-write", "read-only", "read-only"]
    assert (run.job.cwd / "a.txt").exists()
    assert (reader.job.cwd / "b.txt").exists()
    assert "> +from b" in review.job.prompt
    assert "+from a" not in review.job.prompt
    assert "sound: exit code 0" in review.job.prompt
    detail = (await rig.get(item_key="b"))["item"]
    assert git(rig.project, "rev-parse", f"{detail['merged_as']}^2") == detail["review"]["commit"]
    assert await unfinished_worktrees(rig.settings, []) == set()


async def test_only_the_reviewed_commit_lands(rig):
    def act(turn):
        write(turn.job.cwd, {turn.step: "1"})
        if turn.step == "review":
            git(turn.job.cwd, "add", ".")
            git(turn.job.cwd, "commit", "-m", "Slipped in")

    rig.act = act
    await rig.create(writer("a"))

    assert files(rig, await rig.run()) == {"run"}


async def test_empty_failing_or_straying_work_never_reaches_a_reviewer(rig):
    rig.act = writing(rig, a=[{}, {"broken": "", "src/x": ""}, {"broken": None, "y": ""}, {"y": None}])
    await rig.create(writer("a", checks=["sound"], allowed_paths=["src", "broken"], budget={"max_attempts": 4}))

    board = await rig.run()

    assert [turn.step for turn in rig.turns] == ["run"] * 4 + ["review"]
    told = ["No file was changed", "The check sound failed:\n> broken", "outside allowed_paths: y"]
    assert all(reason in turn.job.prompt for reason, turn in zip(told, rig.turns[1:4], strict=True))
    assert files(rig, board) == {"src/x"}


async def test_a_conflict_goes_back_with_its_paths_until_it_is_resolved(rig):
    rig.act = writing(rig, a=[{"README.md": "a\n"}], b=[{"README.md": "b\n"}, {"other": ""}, {"README.md": "a\nb\n"}])
    await rig.create(writer("a"), writer("b", budget={"max_attempts": 3}))
    for key in ("a", "b", "a"):
        await rig.run(item_key=key)

    board = await rig.run()

    _, second, third = rig.asked("run", "b")
    assert "conflicts with work that landed first, in:\n> README.md" in second.job.prompt
    assert "Conflict markers remain in:\n> README.md" in third.job.prompt
    assert len(rig.asked("review", "b")) == 2
    assert git(rig.project, "show", f"{board['integration']['branch']}:README.md") == "a\nb"


async def test_work_that_fails_only_when_merged_does_not_land(rig):
    rig.act = writing(rig, a=[{"left": ""}], b=[{"right": ""}])
    await rig.create(writer("a", checks=["not-both"]), writer("b", budget={"max_attempts": 1}))
    for key in ("a", "b", "a"):
        await rig.run(item_key=key)

    board = await rig.run()

    assert statuses(board) == {"a": "accepted", "b": "blocked"}
    assert board["decisions"][0]["reason"].startswith("MERGED_CHECKS_FAILED")
    assert files(rig, board) == {"left"}
    assert not list(rig.settings.workspace_root.glob("delivery/*merge"))


async def test_a_pause_keeps_what_was_written(rig):
    async def act(turn):
        write(turn.job.cwd, {"half": "1"})
        await asyncio.Event().wait()

    rig.act = act
    await rig.create(writer("a"), cwd="src")
    await rig.run(wait_sec=0)
    await until(lambda: rig.turns)
    await rig.update("pause")

    rig.act = writing(rig, a=[{}, {"rest": "1"}])
    await rig.update("resume")
    assert files(rig, await rig.run()) == {"src/half", "src/rest"}


async def test_a_merge_that_was_not_recorded_is_not_made_twice(rig, monkeypatch):
    async def fail_after(self, to):
        await advance(self, to)
        monkeypatch.undo()
        raise EvexError("GIT_FAILED", "The disk went away.")

    advance = Integration.advance
    monkeypatch.setattr(Integration, "advance", fail_after)
    rig.act = writing(rig, a=[{"a": ""}])
    await rig.create(writer("a"))
    assert (await rig.run())["items"][0]["failure_code"] == "MERGE_FAILED"

    await rig.update("retry_item", item_key="a")
    board = await rig.run()

    assert statuses(board) == {"a": "accepted"}
    assert git(rig.project, "rev-list", "--count", "--merges", board["integration"]["branch"]) == "1"
    assert len(rig.turns) == 2


async def test_writing_needs_a_repository_and_room_under_the_ceiling(tmp_path):
    async with Boards(tmp_path, agents={"claude": {"sandboxCeiling": "read-only"}}).running() as rig:
        with pytest.raises(EvexError, match="NOT_A_REPOSITORY"):
            await rig.create(writer("a"))
        make_repository(rig.project)
        with pytest.raises(EvexError, match="SANDBOX_AUTHORITY_DENIED"):
            await rig.create(writer("a", agent="claude"))

        rig.act = writing(rig, a=[{"a": ""}], b=[{"b": ""}])
        await rig.create(writer("a"), item("b", requirements={"filesystem": "workspace-write"}))
        assert {row["agent"] for row in (await rig.run())["items"]} == {"codex"}


async def test_items_that_all_edit_one_file_need_only_one_more_attempt_each(rig):
    def act(turn):
        if turn.step == "run":
            lines = (turn.job.cwd / "README.md").read_text().splitlines()
            write(turn.job.cwd, {"README.md": "\n".join(sorted({turn.key, *(x for x in lines if len(x) == 1)}))})

    rig.act = act
    await rig.create(*map(writer, "abc"))

    board = await rig.run()

    assert git(rig.project, "show", f"{board['integration']['branch']}:README.md") == "a\nb\nc"


async def test_no_commit_holds_conflict_markers_even_when_more_work_lands_meanwhile(rig):
    attempts = [{"README.md": "b\n"}, {"other": ""}, {"README.md": "a\nb\n"}]
    rig.act = writing(rig, a=[{"README.md": "a\n"}], b=attempts, c=[{"c": ""}])
    await rig.create(writer("a"), writer("b", budget={"max_attempts": 3}), writer("c"))
    for key in ("a", "b", "a", "b", "b", "c", "c"):
        await rig.run(item_key=key)
    assert len(rig.asked("run", "b")) == 2

    board = await rig.run()

    assert files(rig, board) == {"README.md", "other", "c"}
    assert "<<<<<<<" not in git(rig.project, "log", "-p", "-m", board["integration"]["branch"])


async def test_an_item_is_told_what_its_commit_left_out(rig):
    rig.config["checks"] = CHECKS | {"runs": ["sh", "run.sh"]}
    rig.settings = rig.settings.model_validate(rig.config)
    commit(rig.project, {".gitignore": "lib/\n", ".gitattributes": "conf/** filter=git-crypt\n"})
    first = {"run.sh": ". ./lib/util.sh", "lib/util.sh": "true"}
    rig.act = writing(rig, a=[first, {"run.sh": "true", "conf/b.env": "MARKER"}, {"conf/b.env": None}])
    created = await rig.create(writer("a", checks=["runs"], budget={"max_attempts": 3}))
    assert "conf/** are left out" in created["integration"]["warning"]

    board = await rig.run()

    one, two, three = (turn.job.prompt for turn in rig.asked("run", "a"))
    assert "> Changes to conf/** are left out" in one
    assert "The commit does not have these:\n> ignored: lib/util.sh" in two
    assert "git-crypt, which EVEX does not run: conf/b.env" in three
    assert "the commit lacks\n\n> ignored: lib/util.sh" in rig.asked("review", "a")[0].job.prompt
    assert files(rig, board) == {"run.sh"}


async def test_a_submodule_that_another_item_moved_is_not_moved_back(rig, tmp_path):
    library = make_repository(tmp_path / "library")
    old, new = git(library, "rev-parse", "HEAD"), commit(library, {"newer": ""})
    git(rig.project, "-c", "protocol.file.allow=always", "submodule", "add", library, "lib")
    git(rig.project / "lib", "checkout", old)
    commit(rig.project, {})

    def act(turn):
        if turn.step == "run" and turn.key == "bump":
            git(turn.job.cwd / "lib", "checkout", new)
        elif turn.step == "run" and len(rig.asked("run", "late")) > 1:
            write(turn.job.cwd, {"seen": str((turn.job.cwd / "lib/newer").exists())})

    rig.act = act
    await rig.create(writer("bump"), writer("late"))
    for key in ("late", "bump", "bump"):
        await rig.run(item_key=key)

    branch = (await rig.run())["integration"]["branch"]

    assert (git(rig.project, "rev-parse", f"{branch}:lib"), git(rig.project, "show", f"{branch}:seen")) == (new, "True")


async def test_a_check_that_cannot_run_is_told_apart_and_a_cancel_stops_a_setup(tmp_path):
    projects = {str(tmp_path / "project"): {"checks": {"gone": ["no-such-program"]}}}
    async with Boards(tmp_path, projects=projects).running() as rig:
        make_repository(rig.project)
        rig.act = writing(rig, a=[{"a": ""}])
        await rig.create(writer("a", checks=["gone"], budget={"max_attempts": 1}))
        assert (await rig.run())["decisions"][0]["reason"].startswith("CHECKS_NOT_RUN")

        projects[str(rig.project)]["setup"] = [["sleep", "600"]]
        rig.settings = rig.settings.model_validate(rig.config)
        await rig.create(writer("b"))
        await rig.run(wait_sec=0)
        await until(lambda: processes_in(tmp_path, "sleep"))
        await rig.update("cancel")
        assert not processes_in(tmp_path, "sleep")

        projects[str(rig.project)] = {"checks": {"slow": ["sleep", "600"]}}
        rig.settings = rig.settings.model_validate(rig.config)
        rig.act = writing(rig, c=[{"c": ""}])
        await rig.create(writer("c", checks=["slow"]))
        await rig.run(wait_sec=0)
        await until(lambda: processes_in(tmp_path, "sleep"))
        await rig.update("cancel")
        assert not processes_in(tmp_path, "sleep")


@pytest.mark.real
async def test_an_item_and_its_checks_have_git_as_the_user_has_it(tmp_path):
    look = "git describe --tags --abbrev=0; git diff --name-only main; git diff --name-only origin/main; cat .env a.bin"
    expected = "v1\na.bin\nb.bin\nown\na.bin\nb.bin\nown\nincluded old"
    check = ["sh", "-c", f'test "$({look})" = "$0"', expected]
    async with Boards(tmp_path, checks={"look": check}).running() as rig:
        upstream = make_repository(tmp_path / "upstream")
        git(upstream, "tag", "v1")
        git(upstream, "clone", upstream, rig.project)
        git(rig.project, "checkout", "-b", "topic")
        git(rig.project, "lfs", "install", "--local", "--skip-repo")
        write(rig.project, {".git/info/attributes": "*.bin filter=lfs -text", ".git/info/exclude": ".worktreeinclude"})
        commit(rig.project, {"a.bin": "old"})
        write(rig.project, {".env": "included ", ".worktreeinclude": ".env"})
        seen = []

        def act(turn):
            if turn.step == "run":
                write(turn.job.cwd, {"own": "", "b.bin": "new"})
            else:
                command = f". '{turn.job.environment.script}'; {look}"
                seen.append(subprocess.check_output(command, shell=True, cwd=turn.job.cwd, text=True))

        rig.act = act
        await rig.create(writer("a", checks=["look"]))
        board = await rig.run()

    assert (statuses(board), seen) == ({"a": "accepted"}, [expected])
    assert git(rig.project, "show", f"{board['integration']['branch']}:b.bin").startswith("version https://git-lfs")
    git(rig.project, "merge", board["integration"]["branch"])
    assert (rig.project / "b.bin").read_text() == "new"


async def test_markers_that_an_agent_commits_itself_do_not_land(rig):
    def act(turn):
        if turn.step == "run" and len(rig.asked("run", turn.key)) == 1:
            write(turn.job.cwd, {"README.md": f"{turn.key}\n"})
        elif turn.step == "run":
            commit(turn.job.cwd, {})

    rig.act = act
    await rig.create(writer("a"), writer("b"))
    for key in ("a", "b", "a"):
        await rig.run(item_key=key)

    assert "Conflict markers remain in:\nREADME.md" in (await rig.run())["decisions"][0]["reason"]
