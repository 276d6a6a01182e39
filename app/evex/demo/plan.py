"""What the demo's Main is asked to do."""

import json
from pathlib import Path

from evex.core.model import Json
from evex.demo.script import mcp, reply, script, shell
from evex.system.git import git
from evex.worktrees.layout import open_repository

SAMPLE_TASK = (
    "Use two writers. The first adds a function greet(name) in greet.py, commits and reports. "
    "The second describes it in README.md and commits; tell that one to end its turn without reporting."
)


async def make_sample(folder: Path) -> Path:
    await git("init", "--quiet", "--bare", "--template=", "--initial-branch=main", folder)
    repository = await open_repository(folder)
    readme = await repository("hash-object", "-w", "--stdin", stdin="# Sample\n")
    tree = await repository("mktree", stdin=f"100644 blob {readme}\tREADME.md\n")
    await repository.move_branch("main", to=await repository.commit_tree(tree, [], "Start the sample"), expected=None)
    return folder


def prompt(task: str, checkout: Json, branch_prefix: str) -> str:
    return (
        "You are a Main agent with no shell. Get the task below done with create_child, using one writer unless it "
        f"calls for more. Each Child's checkout is {json.dumps(checkout)}, with a new branch whose name starts with "
        f"{branch_prefix!r}. After creating them, end your turn: each Child's message will start a new one. "
        f"When all have ended, sum up in two sentences.\n\nThe task:\n{task}"
    )


def scripted_prompt(checkout: Json, branch_prefix: str) -> str:
    """The sample task, as a script for the stand-in model."""

    def writer(task_key: str, task: str, edit: str, *ending: list[object]) -> list[object]:
        steps = script(shell(f"{edit} && git add -A && git commit -qm '{task}'"), *ending)
        mission = {
            "immediate_task": f"{task}. {steps}",
            "checkout": checkout | {"branch": branch_prefix + task_key},
            "allowed_mutations": ["edit files and commit"],
        }
        return mcp("create_child", task_key=task_key, role="writer", mission=mission)

    greet = """printf 'def greet(name):\\n    return f"Hello, {name}"\\n' > greet.py"""
    report = mcp("send_to_parent", message_key="done", summary="Added greet(name) in greet.py.")
    return script(
        writer("greeting", "Add a greeting", greet, report, reply("Reported.")),
        writer(
            "readme", "Describe the greeting", "echo 'Call greet(name).' >> README.md", reply("The README is done.")
        ),
        reply("My Children's messages come to me."),
    )
