"""What `diff` attaches to a prompt, from real repositories."""

import json

import pytest

from tests.rigs.local import Echo, running
from tests.rigs.repos import commit, git, make_repository, write

pytestmark = pytest.mark.anyio


@pytest.fixture
def shop(tmp_path):
    return make_repository(tmp_path / "code/shop")


@pytest.fixture
async def review(shop, tmp_path):
    config = {"allowedRoots": [str(shop.parent)], "stateDir": str(tmp_path / "state")}
    async with running(config, {"echo": (echo := Echo())}) as bridge:

        async def review(diff, cwd=shop, **more):
            result = await bridge("delegate_task", agent="echo", prompt="Review this.", diff=diff, cwd=str(cwd), **more)
            return echo.jobs[-1].prompt, result["diff"]

        yield review


def files_in(text):
    return [line.rpartition(" b/")[2] for line in text.splitlines() if line.startswith("diff --git")]


async def test_each_kind_of_diff_has_its_own_files_and_commits(review, shop):
    git(shop, "checkout", "-b", "topic")
    commit(shop, {"one": "1\n"}, "First\n\nWhy it is so.")
    commit(shop, {"two": "2\n"}, "Second")
    git(shop, "checkout", "main")
    commit(shop, {"theirs": "3\n"}, "Meanwhile")
    git(shop, "checkout", "topic")
    write(shop, {"README.md": "edited\n", "staged": "4\n", "src/new.py": "5\n", "ignored.log": ""})
    git(shop, "add", "staged")
    before = {path: path.is_file() and path.read_bytes() for path in shop.rglob("*")}

    for diff, files, subjects in [
        ("uncommitted", ["README.md", "src/new.py", "staged"], []),
        ("branch", ["one", "two"], ["First", "Why it is so.", "Second"]),
        ("main...topic", ["one", "two"], ["First", "Why it is so.", "Second"]),
        ("main..", ["one", "theirs", "two"], ["First", "Why it is so.", "Second"]),
        ("HEAD", ["two"], ["Second"]),
        ("main~", [".gitignore", "README.md", "src/app.py"], ["Start"]),
    ]:
        text, facts = await review(diff, shop / "src")
        assert (text.startswith("Review this.\n"), files_in(text), facts) == (True, files, {"files": len(files)}), diff
        assert [s for s in ("Start", "First", "Why it is so.", "Second", "Meanwhile") if s in text] == subjects
    assert {path: path.is_file() and path.read_bytes() for path in shop.rglob("*")} == before


async def test_what_is_denied_filtered_or_too_large_is_named_and_not_sent(review, shop):
    rules = {
        ".claude/settings.json": json.dumps({"permissions": {"deny": ["Read(.env.*)"]}}),
        ".geminiignore": "data/",
        ".gitattributes": "conf/** filter=git-crypt",
    }
    commit(shop, rules | {"data/old": "SECRET\n" * 9})
    git(shop, "mv", "data/old", "moved")
    write(shop, dict.fromkeys(("src/.env.local", "conf/a"), "SECRET") | {"big.lock": "line\n" * 100_000, "z.py": "1"})
    (shop / "README.md").unlink()
    (shop / "README.md").symlink_to("z.py")

    text, facts = await review("uncommitted")

    assert ("SECRET" in text, set(files_in(text))) == (False, {"README.md", "z.py"})
    assert {entry.rpartition(" ")[2] for entry in facts["left_out"]} == {
        "src/.env.local",
        "conf/a",
        "moved",
        "big.lock",
    }
    assert all(entry in text for entry in facts["left_out"])


async def test_a_conflict_a_merge_a_tag_and_a_linked_worktree(review, shop):
    git(shop, "tag", "-am", "Release", "v1.0")
    git(shop, "worktree", "add", "-b", "topic", linked := shop.with_name("linked"))
    commit(linked, {"README.md": "ours\n", "one": "1\n"})
    commit(shop, {"README.md": "theirs\n", "theirs": "2\n"})
    git(linked, "merge", "main", check=False)
    assert "+<<<<<<< HEAD" in (await review("uncommitted", linked))[0]
    commit(linked, {"README.md": "both\n"})
    assert files_in((await review("branch", linked))[0]) == ["README.md", "one"]
    assert files_in((await review("v1.0..", linked))[0]) == ["README.md", "one", "theirs"]

    git(shop, "branch", "-m", "main", "trunk")
    with pytest.raises(Exception, match="name the base"):
        await review("branch", linked)


async def test_many_small_new_files_do_not_crowd_out_an_edit(review, shop):
    write(shop, {f"out/{number}.js": "x" * 2000 for number in range(250)} | {"src/app.py": "real work\n" * 300})
    text, facts = await review("uncommitted")
    assert ("src/app.py" in files_in(text), facts["left_out"][0].startswith("too large: out/")) == (True, True)


async def test_a_repository_with_no_commit_and_odd_files_can_be_reviewed(review, shop):
    git(shop.parent, "init", "new")
    (shop.with_name("new") / "caf\udce9 1.txt").write_bytes(b"caf\xe9\r\ndiff --git a/x b/x\n")

    assert (await review("uncommitted", shop.with_name("new")))[1] == {"files": 1}


async def test_a_repeated_request_starts_no_second_turn_though_the_files_have_changed(review, shop):
    write(shop, {"a": "1"})
    first = await review("uncommitted", idempotency_key="once")
    (shop / "a").unlink()
    assert await review("uncommitted", idempotency_key="once") == first


@pytest.mark.parametrize(
    ("diff", "code"),
    [
        ("uncommitted", "DIFF_EMPTY"),
        ("branch", "DIFF_EMPTY"),
        ("main..typo", "COMMIT_MISSING"),
        ("--output=x", "COMMIT_MISSING"),
        ("a\nb", "INVALID_ARGUMENTS"),
    ],
)
async def test_no_review_starts_without_its_diff(review, diff, code):
    with pytest.raises(Exception, match=code):
        await review(diff)
