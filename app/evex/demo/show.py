"""Runs the demo and tells the terminal what happens."""

import asyncio
import os
import shutil
import tempfile
import webbrowser
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import uuid4

from rich.console import Console
from rich.text import Text

from evex.core.errors import EvexError
from evex.core.missions import Child
from evex.core.model import Json
from evex.demo import plan
from evex.demo.install import install_openhands
from evex.demo.model import ScriptedModel
from evex.demo.openhands import scripted_llm
from evex.demo.stage import Stage, running_stage
from evex.providers.openhands.log import envelope_of, tail_of
from evex.worktrees import commits, publishing, sources
from evex.worktrees.layout import mirror_git, open_repository
from evex.worktrees.mirrors import update_mirror

_REPOSITORY = "demo/repository"
_console = Console(highlight=False, soft_wrap=True)


def _say(who: str, what: str) -> None:
    printable = "".join(character if character.isprintable() else " " for character in what)
    _console.print(Text.assemble((f"{who:<10} ", "bold cyan"), printable))


def _configured_llm() -> Json | None:
    model, key, base_url = (os.environ.get(f"LLM_{part}") for part in ("MODEL", "API_KEY", "BASE_URL"))
    if bool(model) != bool(key):
        raise EvexError("MODEL_INCOMPLETE", "Set both LLM_MODEL and LLM_API_KEY, or neither for a scripted model.")
    return {"model": model, "api_key": key, "base_url": base_url} if model else None


async def run_demo(*, cache: Path, repo: Path | None, task: str | None, dashboard: bool) -> None:
    llm = _configured_llm()
    if bool(repo) != bool(task) or (task and not llm):
        raise EvexError("DEMO_ARGUMENTS", "Your own task needs --repo and --task, with LLM_MODEL and LLM_API_KEY set.")
    scratch = await asyncio.to_thread(lambda: Path(tempfile.mkdtemp(prefix="evex-demo-")).resolve())
    children: dict[str, Child] = {}
    try:
        origin = repo or await plan.make_sample(scratch / "sample.git")
        checkout = await _mirror(origin, scratch / "workspace")
        prefix = f"evex/{uuid4().hex[:6]}/"
        with ExitStack() as stack:
            if llm:
                _say("model", llm["model"])
                prompt = plan.prompt(task or plan.SAMPLE_TASK, checkout, prefix)
            else:
                _say("model", "scripted, since LLM_MODEL and LLM_API_KEY are not set; everything else is real")
                llm, prompt = (
                    scripted_llm(stack.enter_context(ScriptedModel()).url),
                    plan.scripted_prompt(checkout, prefix),
                )
            _say("openhands", f"starting (the first run installs it in {cache})")
            async with running_stage(await asyncio.to_thread(install_openhands, cache), scratch, llm) as stage:
                _say("gateway", f"listening at {stage.service.url}")
                if dashboard:
                    _say("dashboard", link := stage.sign_in.new_link(stage.service.url))
                    await asyncio.to_thread(webbrowser.open, link)
                main_id = await stage.start_main(prompt)
                _say("main", f"started with a capability minted over HTTP, as conversation {main_id}")
                await _follow(stage, main_id, children)
                if dashboard:
                    _say("dashboard", f"stays open until you press Ctrl-C. Its host token is {stage.host_token}")
                    with suppress(asyncio.CancelledError):
                        await asyncio.Event().wait()
    finally:
        # Whatever went wrong, the scratch folder goes only once the work in it is safe.
        if all([await _hand_back(child, repo) for child in children.values() if not child.read_only]):
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)


async def _mirror(origin: Path, workspace: Path) -> Json:
    source = await sources.open_source(str(origin), [origin])
    [head] = await source.git.commits("HEAD")
    if head is None:
        raise EvexError("NO_COMMITS", f"{origin} has no commit for a Child to start from. Make one.")
    mirror = await open_repository(await update_mirror(workspace, _REPOSITORY, str(origin)))
    # A detached HEAD is on no branch that the mirror fetched.
    await mirror.copy_from(source.git, [head], (await mirror.refs()).values())
    if await source.edits(mirror):
        _say("repository", "has uncommitted edits; the Children start from HEAD, without them")
    return {"repository": _REPOSITORY, "head_sha": head}


async def _follow(stage: Stage, main_id: str, children: dict[str, Child]) -> None:
    statuses: dict[str, str] = {}
    shown: set[str] = set()
    while True:
        before = await stage.openhands.conversation(main_id) or {}
        sightings, _ = await stage.service.missions.statuses.of_main(main_id)
        for sighting in sightings:
            child = children[sighting.child.id] = sighting.child
            if child.id not in statuses:
                _say("main", f"created the {child.role} {child.task_key!r} on {child.worktree.branch}")
            if statuses.get(child.id) != sighting.status:
                statuses[child.id] = sighting.status
                _say("child", f"{child.task_key!r} is {sighting.status}")
        for prompt in reversed(await stage.openhands.events(main_id, limit=100, source="user", kind="MessageEvent")):
            if prompt["id"] not in shown and (message := envelope_of(prompt)):
                shown.add(prompt["id"])
                _say("main", f"got {message['kind']} from {message['task_key']!r}: {_gist(message)}")
        after = await stage.openhands.conversation(main_id) or {}
        at_rest = all(state["execution_status"] in ("finished", "error", "stuck") for state in (before, after))
        nothing_came = before["last_user_message_id"] == after["last_user_message_id"]
        if at_rest and nothing_came and all(sighting.settled for sighting in sightings):
            break
        await asyncio.sleep(0.25)
    tail = tail_of(await stage.openhands.events(main_id, limit=20))
    if after["execution_status"] != "finished" or not children:
        cause = tail.error or tail.response or after["execution_status"]
        raise EvexError(
            "DEMO_FAILED", f"The Main did not get its task done: {cause[:1000]} Check LLM_MODEL and its key."
        )
    _say("main", f"finished: {tail.response}")


def _gist(message: Json) -> str:
    parts = (message.get(name) for name in ("error", "summary", "question", "terminal_response", "links"))
    gist = str(next(filter(None, parts), ""))[:300]
    evidence = message.get("evidence")
    return f"{gist} (changed: {', '.join(evidence['changed_files']) or 'nothing'})" if evidence else gist


async def _hand_back(child: Child, repo: Path | None) -> bool:
    """Show a Child's commits, and put its branch in the user's repository. False if the work is still only here."""
    worktree = child.worktree
    await commits.commit(worktree, f"Uncommitted work on {child.task_key}")
    span = f"{worktree.base_sha}..refs/heads/{worktree.branch}"
    for line in (await mirror_git(worktree)("log", "--format=%h %s", span)).splitlines():
        _say("commit", f"{line}  [{worktree.branch}]")
    if repo is None:
        return True
    if refusal := await publishing.publish(worktree.model_copy(update={"repository": str(repo)}), [repo]):
        _say("result", f"kept in {worktree.path}, because {refusal}")
    else:
        _say("result", f"on the branch {worktree.branch} of {repo}")
    return refusal is None
