import pytest

from evex.core.errors import EvexError
from tests.rigs.repos import git, make_repository, write

pytestmark = pytest.mark.anyio
on_each_provider = pytest.mark.parametrize("agent", ["codex", "openhands"])


async def deputy(world, agent="codex", **mission):
    lead = await world.host.create("lead", "deputy", agent=agent, **mission)
    return lead, await world.turn(lead)


@on_each_provider
@pytest.mark.parametrize("reports_first", [True, False])
async def test_its_last_turn_is_heard_of_when_mail_came_in_the_turn_in_which_it_reported(world, agent, reports_first):
    lead, first = await deputy(world, agent)
    part = await world.turn(await first.create("part"))
    for reporter in (first, part) if reports_first else (part, first):
        await reporter.report()
        await world.quiet()
    part.end()
    first.end()

    second = await world.turn(lead)
    assert [(message["kind"], message["task_key"]) for message in second.messages] == [("RESULT", "part")]
    second.end("The last word.")
    result, wake = await world.host.news()
    assert (result["kind"], wake["kind"], wake["terminal_response"]) == ("RESULT", "RECOVERY_WAKE", "The last word.")


@on_each_provider
async def test_it_waits_for_its_children_unheard_and_reads_their_messages_together(world, agent):
    lead, first = await deputy(world, agent)
    parts = [await world.turn(await first.create(key)) for key in "abc"]
    for part in parts[:2]:
        part.end()
        await world.quiet()
    first.end()
    second = await world.turn(lead)
    assert [message["task_key"] for message in second.messages] == ["a", "b"]
    second.end()
    assert (await world.host.news(), await world.host.statuses()) == ([], {"lead": "running"})

    parts[2].end()
    (await world.turn(lead)).end()
    assert [wake["status"] for wake in await world.host.news()] == ["finished"]


@on_each_provider
async def test_mail_does_not_restart_one_that_failed_and_is_read_with_its_resume(world, agent):
    lead, first = await deputy(world, agent)
    part = await world.turn(await first.create("part"))
    first.fail()
    await world.quiet()
    part.end()
    assert [wake["status"] for wake in await world.host.news()] == ["error"]
    assert not world.running()

    await world.host.resume("lead")
    assert [message["kind"] for message in (await world.turn(lead)).messages] == ["RECOVERY_WAKE", "RESUME_MISSION"]


async def test_one_without_allowed_mutations_makes_no_writer(world):
    _, turn = await deputy(world)
    with pytest.raises(EvexError, match=r"SANDBOX_AUTHORITY_DENIED.*allowed_mutations"):
        await turn.create("edit", "writer")
    assert (await turn.create("look", "reviewer"))["status"] == "started"


async def test_its_children_stay_in_its_project(world):
    other, folder = make_repository(world.root / "other"), world.project / "src"
    nested = make_repository(folder / "vendor")
    (folder / "link").symlink_to(other)
    _, turn = await deputy(world, allowed_mutations=["edit"], checkout={"repository": str(folder)})
    for place in (other, world.project, folder / "../../other", folder / "link", nested, "acme/app"):
        with pytest.raises(EvexError, match="REPOSITORY_DENIED"):
            await turn.create("edit", "writer", checkout={"repository": str(place), "branch": "moved"})
    assert [git(each, "branch", "--list", "moved") for each in (other, nested, world.project)] == [""] * 3
    assert (await turn.create("edit", "writer", checkout={"repository": str(folder)}))["status"] == "started"


@pytest.mark.slow
async def test_its_children_inherit_its_bounds_and_its_main_sees_their_work(world):
    world.configure(checks={"lint": ["false"], "own": ["true"]})
    bounds = {"allowed_paths": ["src"], "prohibitions": ["No new dependency"], "checks": ["lint"]}
    lead, first = await deputy(world, allowed_mutations=["fix typos"], **bounds)
    writer = await world.turn(created := await first.create("edit", "writer", checks=["own"]))
    mission = writer.messages[0]["mission"]
    assert (mission["allowed_paths"], mission["checks"]) == (["src"], ["lint", "own"])
    assert mission["prohibitions"] == ["No new dependency", "Change nothing beyond this: fix typos"]

    first.end()
    write(writer.cwd, {"src/app.py": "fixed\n", "README.md": "not its to change\n"})
    writer.end()
    await world.quiet()
    second = await world.turn(lead)
    assert [check["passed"] for check in second.messages[0]["evidence"]["checks"]] == [False, True]
    await second.report()
    [result] = await world.host.news()
    [below] = result["children"]
    assert (below["task_key"], below["changed_files"]) == ("edit", ["README.md", "src/app.py"])
    assert below["head_sha"] == git(world.project, "rev-parse", created["branch"])
    assert "README.md" in below["violations"][0]


async def test_a_read_only_host_neither_creates_nor_resumes_what_can_write(world):
    reader = world.connect(sandbox="read-only")
    for role, mission in (("writer", {}), ("deputy", {"allowed_mutations": ["edit"]})):
        with pytest.raises(EvexError, match="SANDBOX_AUTHORITY_DENIED"):
            await reader.create(role, role, **mission)
        (await world.turn(await world.host.create(role, role, **mission))).end()
        await world.quiet()
        with pytest.raises(EvexError, match="SANDBOX_AUTHORITY_DENIED"):
            await reader.resume(role)


@pytest.mark.parametrize("narrowed", [None, "read-only"])
async def test_narrowing_local_children_stops_resumes_even_those_that_wait(world, narrowed):
    world.configure(openhands={"localChildren": "workspace-write"})
    main = world.conversation()
    turn = await world.turn(await main.create("job", "writer", agent="codex", checkout=main.checkout("job")))
    assert (await main.resume("job", "waits"))["status"] == "queued"

    world.configure(openhands={"localChildren": narrowed})
    with pytest.raises(EvexError, match=r"AGENT_UNAVAILABLE|SANDBOX_AUTHORITY_DENIED"):
        await main.resume("job", "later")
    turn.end()
    await world.quiet()
    assert ([wake["status"] for wake in main.log], len(world.turns)) == (["finished", "failed_to_start"], 1)


async def test_a_deputy_on_the_server_has_local_children_only_as_any_conversation_does(world):
    _, turn = await deputy(world, "openhands", allowed_mutations=["edit"])
    with pytest.raises(EvexError, match="AGENT_UNAVAILABLE"):
        await turn.create("a", agent="codex")
    world.configure(openhands={"localChildren": "read-only"})
    with pytest.raises(EvexError, match="SANDBOX_AUTHORITY_DENIED"):
        await turn.create("a", "writer", agent="codex")
    assert (await turn.create("a", agent="codex"))["status"] == "started"
    assert (await turn.create("b", "writer"))["status"] == "started"
