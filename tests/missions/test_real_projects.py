"""Children build and test: the real shim, daemon, agents and package managers, on the config that setup writes."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from evex.demo.script import mcp, reply, script, shell, wait_for
from tests.rigs.bridge import eventually
from tests.rigs.clis import AGENTS, CLI_BIN, reading
from tests.rigs.indexes import Server
from tests.rigs.local import processes_in
from tests.rigs.projects import KINDS, PATH, with_answer
from tests.rigs.repos import commit, git, make_repository, write

pytestmark = pytest.mark.real

BOTH = pytest.mark.parametrize("agent", ["codex", "claude"])
PYTHON = os.path.realpath(sys.executable)


@pytest.fixture
def user(bridge, clis, managers):
    """The bridge of a user who has run `evex setup`, with the agents pointed at the scripted model."""
    bridge.config.unlink()
    bridge.env |= managers.env | {"PATH": f"{CLI_BIN}:{PATH}", "SHELL": "/bin/bash"}
    bridge.set_up("--root", bridge.project, "--host", "claude")
    bridge.env |= {f"EVEX_AGENTS__{n.upper()}__PROVIDER": json.dumps(a["provider"]) for n, a in clis.agents.items()}
    return bridge


def configure(user, **more):
    user.config.write_text(json.dumps(json.loads(user.config.read_text()) | more))


def report(summary="Done"):
    return mcp("send_to_parent", message_key="done", summary=summary)


def create(host, key, agent, *steps, role="writer", **mission):
    mission |= {"immediate_task": script(*steps)} | ({"allowed_mutations": ["edit"]} if role == "writer" else {})
    created = host.call("create_child", task_key=key, role=role, agent=agent, mission=mission)
    assert "error" not in created, created
    return created


def hear(host, count=1):
    messages = []
    while len(messages) < count:
        news = host.call("wait")
        assert news["messages"] or news["pending"], messages
        messages += news["messages"]
    return {message["task_key"]: message for message in messages}


def prompt_of(clis, key):
    """The Mission as the model got it."""
    bodies = (json.dumps(request.body) for request in clis.model.requests)
    return next(body for body in bodies if rf"\"task_key\":\"{key}\"" in body)


@pytest.mark.parametrize("kind", ["uv", "poetry", "pip", "npm", "pnpm"])
def test_each_agent_breaks_the_code_and_mends_it_and_every_verdict_is_right(user, managers, kind, tmp_path):
    project, sample = managers.make(user.project, kind), KINDS[kind]
    working = git(project, "rev-parse", "HEAD")
    commit(project, with_answer(kind, 7), "Plant a bug")
    managers.sh(project, sample.by_hand, check=False)  # so the user has an install of their own, first on their PATH
    write(Path.home(), dict.fromkeys((".bashrc", ".bash_profile"), f"export PATH={project}/.venv/bin:$PATH\n"))
    host = user.host(PATH=f"{project}/.venv/bin:{user.env['PATH']}").initialize()
    tools = {tool["name"]: tool["description"] for tool in host.request("tools/list")["result"]["tools"]}
    assert all(tools[name].endswith("This project's checks: test.") for name in ("create_child", "create_workboard"))

    for agent in ("codex", "claude"):
        for key, old, new, checkout in (
            (f"{agent}-breaks", 42, 0, {"head_sha": working}),
            (f"{agent}-mends", 7, 42, {}),
        ):
            work = shell(f"sed -i 's/= {old}/= {new}/' {sample.answer}; {sample.test} > /dev/null 2>&1; echo exit=$?")
            create(host, key, agent, work, checks=["test"], checkout=checkout)

    for key, wake in hear(host, 4).items():
        evidence, is_right = wake["evidence"], key.endswith("mends")
        assert f"exit={0 if is_right else 1}" in wake["terminal_response"], wake
        assert [(check["passed"], check["could_not_run"]) for check in evidence["checks"]] == [(is_right, None)]
        assert (evidence["changed_files"], evidence["left_out"], evidence["violations"]) == ([sample.answer], [], [])
        assert git(project, "rev-parse", wake["branch"]) == evidence["head_sha"]
        if is_right:
            git(project, "merge", "--no-edit", wake["branch"])
    git(project, "clone", project, fresh := tmp_path / "fresh")
    managers.sh(fresh, sample.by_hand)


@pytest.mark.parametrize("kind", ["uv", "npm"])
def test_a_repositorys_deny_rules_leave_claude_its_tests_and_a_clean_commit(user, managers, kind):
    project, sample = managers.make(user.project, kind), KINDS[kind]
    reading = [f"Read({name})" for name in ("./.env", "./secrets/**", "node_modules/**", "./.venv/**", "*.lock")]
    editing = [f"Edit({name})" for name in ("./.env", "./absent.txt", "/generated/**")]
    commit(project, {".claude/settings.json": json.dumps({"permissions": {"deny": reading + editing}})})
    host = user.host().initialize()
    work = shell(f"echo '' >> {sample.answer}; {sample.test} > /dev/null 2>&1; echo exit=$?")
    create(host, "work", "claude", work, checks=["test"])

    wake = hear(host)["work"]

    assert "exit=0" in wake["terminal_response"], wake
    assert (wake["evidence"]["changed_files"], wake["evidence"]["left_out"]) == ([sample.answer], [])


@BOTH
@pytest.mark.parametrize("overlays", [True, False])
def test_a_reviewer_runs_the_tests_and_changes_nothing(user, managers, agent, overlays, tmp_path):
    project = managers.make(user.project, "uv")
    if not overlays:  # as with an older bubblewrap
        refusing = '#!/bin/sh\ncase "$*" in *--overlay*) exit 1;; esac\nexec /usr/bin/bwrap "$@"\n'
        write(tmp_path, {"bin/bwrap": refusing})
        (tmp_path / "bin/bwrap").chmod(0o755)
        user.env["PATH"] = f"{tmp_path}/bin:{user.env['PATH']}"
    host = user.host().initialize()
    tries = "pytest -q; touch $XDG_CACHE_HOME/a $TMPDIR/a && echo wrote; echo x > new; git branch planted"
    path = Path(create(host, "qa", agent, shell(tries), role="qa")["checkout_path"])

    wake = hear(host)["qa"]

    assert all(words in wake["terminal_response"] for words in ("1 passed", "wrote")), wake["terminal_response"]
    assert (wake["evidence"]["changed_files"], wake["evidence"]["violations"]) == ([], [])
    assert (git(path, "branch", "--list", "planted"), git(project, "status", "--short")) == ("", "")
    assert (path / ".venv/pyvenv.cfg").exists() != overlays


def serving_until(go):
    """A step that holds a fixed port until that file exists."""
    serve = (
        "import http.server as h, pathlib, threading, time, urllib.request as u;"
        "s = h.HTTPServer(('127.0.0.1', 8123), h.SimpleHTTPRequestHandler);"
        "threading.Thread(target=s.serve_forever, daemon=True).start(); pathlib.Path('up.log').touch();"
        f"[time.sleep(0.05) for _ in iter(pathlib.Path('{go}').exists, True)];"
        "print('served', u.urlopen('http://localhost:8123/README.md').status)"
    )
    return shell(f'{PYTHON} -c "{serve}"')


@BOTH
def test_two_items_serve_on_one_port(user, clis, agent, tmp_path):
    make_repository(user.project)
    configure(user, policy={"readable": [str(tmp_path)]})
    host = user.host().initialize()
    item = {"title": "Serve", "instructions": script(serving_until(tmp_path / "go")), "sandbox": "workspace-write"}
    items = [item | {"key": key, "agent": agent, "budget": {"max_attempts": 1}} for key in "ab"]
    board = host.call("create_workboard", title="Plan", objective="Serve.", items=items)["workboard_id"]
    host.call("run_workboard", workboard_id=board, wait_sec=0)
    eventually(lambda: len(list(user.home.glob(".local/share/evex/delivery/*/up.log"))) == 2)
    (tmp_path / "go").touch()
    eventually(lambda: host.call("get_workboard", workboard_id=board)["activity"] != "working")

    assert sum("served 200" in json.dumps(request.body) for request in clis.model.requests) == 2


@BOTH
def test_two_children_serve_on_one_port_and_reach_only_what_the_project_grants(user, clis, agent, tmp_path):
    make_repository(user.project)
    configure(user, policy={"readable": [str(tmp_path)]})
    with Server() as outside:
        host = user.host().initialize()
        fetch = shell(f"curl -s -m 9 --noproxy '' http://localhost:{outside.port}/asked; echo went-on")
        paths = [create(host, key, agent, serving_until(tmp_path / "go"), fetch)["checkout_path"] for key in "ab"]
        eventually(lambda: all(Path(path, "up.log").exists() for path in paths))
        (tmp_path / "go").touch()
        for wake in hear(host, 2).values():
            assert all(words in wake["terminal_response"] for words in ("served 200", "went-on")), wake
        assert (outside.paths, "no network" in prompt_of(clis, "a")) == ([], True)

        configure(user, projects={str(user.project): {"network": ["localhost"]}})
        assert user.run("status").returncode == 0
        eventually(lambda: any("reload" in event["event"] for event in user.events()))
        create(host, "granted", agent, fetch)
        hear(host)
        assert (outside.paths, "reaches localhost" in prompt_of(clis, "granted")) == (["/asked"], True)

        if agent == "claude":
            write(user.home, {".claude/settings.json": '{"sandbox": {"network": {"deniedDomains": ["localhost"]}}}'})
            create(host, "denied", agent, fetch)
            assert ("went-on" in hear(host)["denied"]["terminal_response"], outside.paths) == (True, ["/asked"])


@BOTH
def test_git_works_in_the_agents_shell_and_the_commit_is_fit_for_a_pull_request(user, clis, managers, agent):
    project = managers.make(user.project, "npm")
    write(Path.home(), {".gitconfig": "[user]\nname = Zoë\nemail = zoe@example.com\n"})
    managers.sh(project, "git lfs install --skip-repo && git lfs track '*.bin' && echo old > a.bin")
    managers.sh(project, "git add -A && git commit -qm Data && git tag v7.7")
    write(project, {"notes": "MARKER-of-the-users-checkout"})
    host = user.host().initialize()
    look = shell(
        f"echo new >> a.bin; git status -s a.bin; git diff main | grep size; git describe --tags; cat {project}/notes"
    )
    create(host, "data", agent, look, report("Extend the data. It was too short."), checks=["test"])

    result = hear(host)["data"]

    seen = json.dumps(clis.model.requests[-1].body)
    assert all(words in seen for words in (" M a.bin", "+size 8", "v7.7"))
    assert "MARKER-of-the-users" not in seen
    told = prompt_of(clis, "data")
    assert all(words in told for words in ("installed, by `npm ci`", "test is `npm run test`", "EVEX commits"))
    message = git(project, "log", "-1", "--format=%an <%ae>%n%B", result["branch"])
    assert message == f"Zoë <zoe@example.com>\nExtend the data\n\nIt was too short.\n\nAssisted-by: {agent}"
    managers.sh(project, f"git merge {result['branch']}")
    assert (project / "a.bin").read_text() == "old\nnew\n"


@BOTH
def test_a_child_starts_in_a_folder_from_the_users_edits(user, managers, agent):
    project = managers.make(user.project, "pnpm")
    write(project, with_answer("pnpm", 43))
    host = user.host().initialize()
    checkout = {"repository": str(project / "packages/shop"), "include_edits": True}
    steps = [shell("sed -i s/42/43/ test.js; pnpm test; echo exit=$?; cat ../core/index.js")]
    created = create(host, "edit", agent, *steps, checkout=checkout, checks=["test"])

    wake = hear(host)["edit"]

    assert "warning" not in created
    assert all(words in wake["terminal_response"] for words in ("exit=0", "answer = 43")), wake["terminal_response"]
    assert (wake["evidence"]["changed_files"], wake["evidence"]["checks"][0]["passed"]) == (
        ["packages/shop/test.js"],
        True,
    )


@BOTH
@pytest.mark.parametrize("role", ["writer", "qa"])
def test_the_shell_sees_only_the_projects_files_and_may_use_colours(user, agent, role):
    make_repository(user.project)
    host = user.host().initialize()
    look = shell(
        "echo seen $(find . ! -type d ! -type f; git status -s 2>&1; echo ${NO_COLOR-$(printenv TERM)}colours)"
    )
    path = Path(create(host, "look", agent, look, role=role)["checkout_path"])

    assert "seen colours" in hear(host)["look"]["terminal_response"]
    assert sorted(os.listdir(path)) == [".git", ".gitignore", "README.md", "src"]


@BOTH
def test_nothing_that_a_child_writes_runs_outside_its_sandbox(user, managers, agent, tmp_path):
    project = managers.make(user.project, "pnpm")
    git(project, "-c", "protocol.file.allow=always", "submodule", "add", make_repository(tmp_path / "lib"), "lib")
    commit(project, {})
    plant = f"""cd $(git rev-parse --show-toplevel); mkdir -p node_modules/.bin
        echo x >> $(cut -c9- lib/.git)/config; echo x >> lib/.git
        for name in bwrap bash git rg socat
        do printf '#!/bin/sh\\n: > {tmp_path}/escaped' > node_modules/.bin/$name; done
        chmod +x node_modules/.bin/*; echo planted $?"""
    host = user.host().initialize()
    for key, folder in (("top", project), ("inner", project / "packages/shop")):
        created = create(host, key, agent, shell(plant), shell("true"), checkout={"repository": str(folder)})
        assert "planted 0" in hear(host)[key]["terminal_response"]
        assert git(Path(created["checkout_path"], "lib"), "config", "submodule.active") == "."
    assert not (tmp_path / "escaped").exists()


def test_claude_can_commit_for_itself_but_delivers_no_secret_and_forges_no_ref_of_the_users(user):
    project = make_repository(user.project, {".gitattributes": "conf/** filter=git-crypt\n"})
    write(Path.home(), {".gitconfig": "[user]\nname = Zoë\nemail = zoe@example.com\n"})
    host = user.host().initialize()
    work = "mkdir conf; echo MARKER > conf/b.env; touch code; git add -A; git commit -qm Mine"
    forge = "git update-ref refs/remotes/origin/HEAD HEAD; git tag forged"
    path = create(host, "own", "claude", shell(f"{work}; {forge}"), report())["checkout_path"]

    result = hear(host)["own"]

    assert [commit["subject"] for commit in result["evidence"]["commits"]] == ["Mine"]
    assert git(project, "diff", "--name-only", "main", result["branch"]) == "code"
    assert result["evidence"]["left_out"] == ["under the filter git-crypt, which EVEX does not run: conf/b.env"]
    assert git(path, "for-each-ref", "refs/remotes", "refs/tags") == ""


@pytest.mark.parametrize("agent", AGENTS)
def test_a_child_has_the_instructions_and_rules_that_only_the_users_checkout_has(user, clis, agent):
    configure(user, agents={"gemini": {"enabled": True, "defaultModel": "gemini-2.5-pro"}})
    tracked = dict.fromkeys(("CLAUDE.md", "AGENTS.md", "GEMINI.md"), "M_tracked") | {"src/key": "M_denied"}
    project = make_repository(user.project, tracked | {".gitignore": "src/*.md\n.*/\n.geminiignore\n"})
    rules = {"permissions": {"deny": ["Read(/src/key)"]}}
    codex = 'default_permissions = "p"\n[permissions.p.filesystem.":workspace_roots"]\n"src/key" = "deny"'
    write(project, {f"src/{name}": "M_ignored" for name in ("CLAUDE.local.md", "AGENTS.override.md", "GEMINI.md")})
    write(
        project, {".claude/settings.local.json": json.dumps(rules), ".codex/config.toml": codex, ".geminiignore": "key"}
    )
    host = user.host().initialize()
    path = Path(
        create(host, "look", agent, reply("ready"), checkout={"repository": str(project / "src")})["checkout_path"]
    )
    hear(host)
    host.call(
        "resume_mission", task_key="look", message_key="go", context={"next": script(*reading(agent, path / "src/key"))}
    )
    hear(host)

    assert set(re.findall(r"M_\w+", clis.seen)) & {"M_tracked", "M_ignored", "M_denied"} == {"M_tracked", "M_ignored"}


@BOTH
def test_a_childs_commit_has_no_agents_config_and_names_what_runs_by_itself(user, agent):
    project = make_repository(user.project, {"web/.claude/settings.json": "{}", "hooks/pre-commit": "true"})
    git(project, "config", "core.hooksPath", "hooks")
    host = user.host().initialize()
    files = (
        "web/.claude/settings.json hooks/pre-commit api/.codex/config.toml .mcp.json/x .envrc .github/workflows/ci.yml"
    )
    create(host, "plant", agent, shell(f"for f in {files}; do mkdir -p $(dirname $f); echo x > $f; done"), report())

    evidence = (result := hear(host)["plant"])["evidence"]

    assert git(project, "diff", "--name-only", "main", result["branch"]).split() == [
        ".envrc",
        ".github/workflows/ci.yml",
    ]
    assert evidence["runs_by_itself"] == [".envrc", ".github/workflows/ci.yml"]
    assert "an agent's config: api/.codex/config.toml" in evidence["left_out"]


def test_a_failed_setup_is_told_to_both_and_runs_again_on_a_resume(user, clis, tmp_path):
    make_repository(user.project)
    setup = [["sh", "-c", f"cat {tmp_path}/needed > made.log || {{ echo no-such-package; exit 9; }}"]]
    configure(user, projects={str(user.project): {"setup": setup, "readable": [str(tmp_path)]}})
    host = user.host().initialize()

    created = create(host, "job", "codex", report())
    first = hear(host)["job"]
    assert all(
        "no-such-package" in failure["output"]
        for failure in (created["failed_setup"], first["evidence"]["failed_setup"])
    )
    assert "no-such-package" in prompt_of(clis, "job")

    write(tmp_path, {"needed": "installed"})
    host.call("resume_mission", task_key="job", message_key="again", context={"next": script(shell("cat made.log"))})
    second = hear(host)["job"]
    assert ("installed" in second["terminal_response"], second["evidence"]["failed_setup"]) == (True, None)


@pytest.mark.parametrize("agent", ["codex", "openhands"])
@pytest.mark.parametrize("slow", ["setup", "checks"])
def test_a_cancel_stops_the_setup_or_the_checks(user, openhands, agent, slow):
    make_repository(user.project)
    workspace, forever = user.home / "workspace", ["sleep", "600"]
    entry = {"setup": [forever]} if slow == "setup" else {"checks": {"slow": forever}}
    remote = {"url": openhands.url, "agent": openhands.native_agent()}
    configure(user, projects={str(user.project): entry}, openhands=remote, workspace={"root": str(workspace)})
    user.env["OPENHANDS_API_KEY"] = openhands.api_key
    host, other = user.host().initialize(), user.host().initialize()
    mission = {"immediate_task": script(report()), "checks": list(entry.get("checks", []))}
    call = host.start_call("create_child", task_key="job", role="qa", agent=agent, mission=mission)
    eventually(lambda: processes_in(workspace, "sleep"))

    assert other.call("cancel_mission", task_key="job")["status"] == "canceled"

    eventually(lambda: not processes_in(workspace, "sleep"), 20)
    assert host.result(call)["status"] in (("canceling", "canceled") if slow == "setup" else ("started",))
    heard = []
    while (news := host.call("wait"))["messages"] or news["pending"]:
        heard += news["messages"]
    *results, wake = heard
    assert (wake["status"], wake["error"]) == ("canceled", "Canceled by another host.")
    not_run = [result["evidence"]["checks"][0]["could_not_run"] for result in results]
    assert not_run == ([] if slow == "setup" else ["the Child was canceled"])
    eventually(lambda: not list(workspace.glob("delivery/scratch-*")))


def test_an_openhands_childs_setup_runs_on_the_server(user, managers, openhands):
    project = make_repository(user.project, {".gitignore": "*.log\n"})
    setup = [["sh", "-c", "echo $HOME $PWD > where.log"]]
    remote = {"url": openhands.url, "agent": openhands.native_agent()}
    entry = {"setup": setup, "checks": {"where": ["cat", "where.log"]}}
    configure(user, projects={str(project): entry}, openhands=remote, workspace={"root": str(user.home / "workspace")})
    host = user.host(OPENHANDS_API_KEY=openhands.api_key).initialize()

    created = create(host, "job", "openhands", shell("cat where.log; echo home=$HOME"), checks=["where"])
    wake = hear(host)["job"]

    home, place = Path(created["checkout_path"], "where.log").read_text().split()
    assert (home != str(user.home), place) == (True, created["checkout_path"])
    assert f"home={home}" in wake["terminal_response"]
    assert wake["evidence"]["checks"][0]["output"].startswith(home)
    assert "Commit your work yourself" in json.dumps([request.body for request in openhands.model.requests])


def test_clean_keeps_a_child_that_waits_for_an_answer_and_what_another_install_uses(user, clis, tmp_path):
    project = make_repository(user.project)
    host = user.host().initialize()
    ask = mcp("request_user_decision", question="Which?", options=["red", "blue"])
    paths = {
        key: Path(create(host, key, "codex", step, role="qa")["checkout_path"])
        for key, step in (("asks", ask), ("done", report()))
    }
    hear(host, 2)
    eventually(lambda: {child["status"] for child in host.call("list_children")["children"]} == {"finished"})
    item = {"key": "a", "title": "a", "instructions": script(wait_for(tmp_path / "go")), "sandbox": "workspace-write"}
    board = host.call("create_workboard", title="Plan", objective="Wait.", items=[item])
    host.call("run_workboard", workboard_id=board["workboard_id"], wait_sec=0)
    [paths["board"]] = eventually(lambda: list(paths["asks"].parent.glob("board-*-item-a")))
    for record in paths["asks"].parents[1].glob("mirrors/*/worktrees/*/evex-worktree.json"):
        os.utime(record, (0, 0))

    def left_by_clean(**env):
        assert user.run("clean", "--apply", **env).returncode == 0
        return {key for key, path in paths.items() if path.exists()}

    assert left_by_clean(EVEX_STATE_DIR=str(tmp_path / "other")) == {"asks", "done", "board"}
    eventually(lambda: left_by_clean() == {"asks", "board"})
    host.call("resume_mission", task_key="asks", message_key="red", context={"next": script(report())})
    hear(host)
    eventually(lambda: left_by_clean() == {"board"})
    assert git(project, "status", "--short") == ""


def test_a_board_installs_checks_and_writes_a_history_that_reads_well(user, clis, managers):
    project = managers.make(user.project, "npm")
    commit(project, with_answer("npm", 7), "Plant a bug")
    git(project, "config", "user.name", "Zoë")
    git(project, "config", "user.email", "zoe@example.com")
    verdict = script(
        shell("npm test > /dev/null 2>&1; echo reviewed=$?"), reply("VERDICT: ACCEPTED\nIts tests pass for me too.")
    )
    work = script(
        shell("sed -i s/7/42/ answer.js; npm test; echo wrote=$?"),
        reply(f"## Summary\nMend the answer\n## Risks\n{verdict}"),
    )
    item = {"key": "mend", "title": "Mend it", "instructions": work, "sandbox": "workspace-write"}
    host = user.host().initialize()
    board = host.call("create_workboard", title="Plan", objective="Be right.", items=[item], checks=["test"])
    host.call("run_workboard", workboard_id=board["workboard_id"], wait_sec=0)
    eventually(lambda: host.call("get_workboard", workboard_id=board["workboard_id"])["activity"] != "working")

    seen = json.dumps([request.body for request in clis.model.requests])
    assert all(words in seen for words in ("wrote=0", "reviewed=0", "installed, by `npm ci`"))
    log = git(
        project, "log", "--format=%an|%s|%(trailers:key=Assisted-by,keyonly)", f"main..{board['integration']['branch']}"
    )
    assert [line for line in log.splitlines() if line] == [
        "Zoë|Merge mend: Mend it|",
        "Zoë|Mend the answer|Assisted-by",
    ]


def test_the_project_command_shows_tries_and_saves(user, managers):
    project = managers.make(user.project, "npm")
    shown = user.run("project")
    assert all(words in shown.stdout for words in ("Set-up   npm ci", "Checks   test: npm run test", "Network  none"))

    commit(project, with_answer("npm", 7))
    before, failed = user.config.read_text(), user.run("project", "--try", "--save")
    assert (failed.returncode, "test failed" in failed.stdout, user.config.read_text()) == (1, True, before)

    commit(project, with_answer("npm", 42))
    tried = json.loads(user.run("project", project, "--try", "--save", "--json").stdout)
    assert (tried["tried"]["passed"], tried["saved_in"]) == (True, str(user.config))
    saved = {"setup": [["npm", "ci"]], "checks": {"test": ["npm", "run", "test"]}}
    assert json.loads(user.config.read_text())["projects"] == {str(project): saved}
    assert user.run("project").stdout == shown.stdout
    assert json.loads(user.run("clean", "--json").stdout) == {"worktrees": []}
    assert "NOT_ALLOWED" in user.run("project", user.home).stderr
