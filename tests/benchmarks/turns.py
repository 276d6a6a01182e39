"""`delegate_task` on the real CLIs, against the very same command run directly."""

import subprocess

import psutil

from evex.demo.dialects import CLI_DIALECTS
from evex.demo.model import ScriptedModel
from evex.demo.script import reply, script, wait_for
from tests.benchmarks.figures import Figure, in_turn, timed
from tests.rigs.bridge import Bridge, eventually
from tests.rigs.clis import Clis
from tests.rigs.repos import make_repository


def command_of(agent, bridge, host, model, **options):
    """The arguments and environment that EVEX gives the agent, read off a turn that stays open for its files."""
    asked = len(model.requests)
    host.call("delegate_task", agent=agent, prompt=script(wait_for(bridge.home / "never")), wait_sec=0, **options)
    eventually(lambda: any(request.body for request in model.requests[asked:]))
    process = max(bridge.daemon().children(), key=psutil.Process.create_time)
    return process.cmdline(), process.environ()


async def turns(folder):
    with ScriptedModel(CLI_DIALECTS) as model, Bridge(folder) as bridge:
        host = bridge.configure(agents=Clis(model, folder).write_home().agents).host().initialize()
        for agent in ("codex", "claude"):
            argv, env = command_of(agent, bridge, host, model)
            for chars in (100, 500_000):
                prompt = script(reply("word ", times=chars // 5)).rjust(chars, "x")

                def directly(argv=argv, env=env, prompt=prompt):
                    subprocess.run(
                        argv, env=env, cwd=bridge.project, input=prompt.encode(), capture_output=True, check=True
                    )

                def by_tool(agent=agent, prompt=prompt):
                    assert host.call("delegate_task", agent=agent, prompt=prompt)["status"] == "completed"

                def by_command(agent=agent, prompt=prompt):
                    assert bridge.run("delegate", agent, stdin=prompt).returncode == 0

                tool_ms, command_ms, direct_ms = await in_turn(11, *map(timed, (by_tool, by_command, directly)))
                case = f"{agent}, {chars:,} characters each way"
                yield Figure(f"`delegate_task`: {case}", "ms", tool_ms, direct_ms, 1.1)
                yield Figure(f"`evex delegate`: {case}", "ms", command_ms, direct_ms)
        yield await writing(bridge, host, model)


async def writing(bridge, host, model):
    """A writing turn searches its directory before and after, for what must be protected."""
    files = {f"d{number % 500}/e{number % 7}/f{number}.py": "" for number in range(50_000)}
    # Writers in one directory take turns, so the one that stays open has another.
    held, own = (make_repository(bridge.project / name, files) for name in ("held", "own"))
    argv, env = command_of("claude", bridge, host, model, cwd=str(held), sandbox="workspace-write")
    prompt = script(reply("word"))

    def directly():
        subprocess.run(argv, env=env, cwd=held, input=prompt.encode(), capture_output=True, check=True)

    def by_tool():
        asked = {"agent": "claude", "prompt": prompt, "cwd": str(own), "sandbox": "workspace-write"}
        assert host.call("delegate_task", **asked)["status"] == "completed"

    return Figure(
        "`delegate_task`: claude, writing among 50,000 files", "ms", *await in_turn(11, timed(by_tool), timed(directly))
    )
