"""Repositories as people have them: with tags, submodules, LFS, filters, partial clones and other formats."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from evex.core.errors import EvexError
from evex.worktrees.clean import clean
from evex.worktrees.mirrors import update_mirror
from tests.rigs.projects import conda_program
from tests.rigs.repos import commit, git, make_repository, write

pytestmark = [pytest.mark.anyio, pytest.mark.real]

LARGE = "0123456789" * 300_000
LOCAL = ("-c", "protocol.file.allow=always")


@pytest.fixture(autouse=True, params=["system", "newest"])
def either_git(request, monkeypatch):
    if request.param == "newest":
        monkeypatch.setenv("PATH", f"{conda_program('git').parent}:{os.environ['PATH']}")
        monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")
    return request.param


@pytest.fixture
def user(place):
    return place.sample.origin


@pytest.fixture
def with_lfs(user):
    git(user, "lfs", "install", "--local", "--skip-repo")
    commit(user, {".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n", "old.bin": "old content"})


@pytest.fixture
def with_crypt(user):
    git(user, "crypt", "init")
    commit(user, {".gitattributes": "conf/** filter=git-crypt diff=git-crypt\n", "conf/a.env": "KEY=old\n"})


@pytest.fixture
def with_submodule(place, user):
    inner = make_repository(place.root / "origins/acme/inner", {"inner.txt": "inner\n"})
    library = make_repository(place.root / "origins/acme/library", {"lib.sh": "echo library\n"})
    git(library, *LOCAL, "submodule", "add", inner, "inner")
    commit(library, {})
    git(user, *LOCAL, "submodule", "add", library, "vendor/lib")
    git(user, *LOCAL, "submodule", "update", "--init", "--recursive")
    commit(user, {})


def sh(cwd, command):
    return git(cwd, "-c", f"alias.sh=!{command}", "sh")


def age(checkout):
    """Make git look at every file's content."""
    for path in checkout.rglob("*"):
        if ".git" not in path.parts and path.is_file():
            os.utime(path, (time.time() + 5, time.time() + 5))


def all_objects(repository):
    return subprocess.check_output(["git", "cat-file", "--batch-all-objects", "--batch"], cwd=repository)


async def why_kept(place, worktree):
    async def none(present):
        return ()

    os.utime(worktree.mirror / "worktrees" / worktree.path.name / "evex-worktree.json", (0, 0))
    return next(f.kept_because for f in await clean(place.settings(), none, apply=True) if f.path == worktree.path)


async def test_tags_and_branches_are_as_in_the_checkout_and_follow_it(place, user):
    clone = place.root / "origins/clone"
    git(user, "tag", "-a", "v1.0", "-m", "First")
    git(user, "clone", user, clone)
    commit(clone, {"on-main": "1"})
    git(clone, "checkout", "-b", "fix")
    commit(clone, {"on-fix": "1"})
    command = "git describe --tags; git diff --stat main; git diff --stat origin/main; git rev-parse --verify -q old"

    for name in ("first", "second"):
        worktree = await place.prepare_by_path(name, repository=str(clone))
        expected = sh(clone, f"{command}; true")
        assert sh(worktree.path, f"{command}; true") == (await place.run(worktree, command)).strip() == expected
        git(clone, "branch", "--force", "main", "origin/main")  # backwards
        git(clone, "branch", "-m", "fix", f"fix/{name}", check=False)
        git(clone, "tag", "--force", "v1.1")


async def test_following_the_user_never_moves_a_childs_branch(place, user):
    git(user, "branch", "topic")
    writer = await place.prepare_by_path("writer", branch="topic")
    head = commit(writer.path, {"a": "1"})
    own = await place.prepare_by_path("own", branch="fresh")
    git(user, "branch", "--force", "topic", commit(user, {"b": "1"}))
    git(user, "branch", "fresh/other")

    await place.prepare_by_path("later")

    assert git(writer.mirror, "rev-parse", "topic", "fresh").split() == [head, own.base_sha]


async def test_a_deepened_clone_has_its_history(place, user):
    git(user, "tag", "v1")
    commit(user, {"a": "1"})
    git(user, "clone", "--depth=1", user.as_uri(), shallow := place.root / "origins/shallow")
    await place.prepare_by_path("first", repository=str(shallow))
    git(shallow, "fetch", "--unshallow", "--tags")

    worktree = await place.prepare_by_path("second", repository=str(shallow))
    assert git(worktree.path, "describe", "--tags") == git(shallow, "describe", "--tags")


@pytest.mark.usefixtures("with_submodule")
async def test_submodules_are_there_and_work_in_one_is_named_and_kept(place, user):
    worktree = await place.prepare_by_path()
    assert (worktree.warnings, worktree.edits_left_out, git(worktree.path, "status", "--short")) == ((), False, "")
    status = git(user, "submodule", "status")[:40]
    assert git(worktree.path, "submodule", "status")[:40] == status
    assert (
        await place.run(worktree, "sh vendor/lib/lib.sh; cat vendor/lib/inner/*; git status -s") == "library\ninner\n"
    )

    write(worktree.path, {"vendor/lib/new.sh": "1", "vendor/lib/inner/inner.txt": "changed", "own": "1"})
    place.config["checks"] = {"new": ["cat", "vendor/lib/new.sh"]}
    evidence = await place.deliver(worktree, "new")
    assert (evidence.checks[0].passed, evidence.dirty, evidence.changed_files) == (False, True, ("own",))
    assert evidence.left_out == ("in a submodule: vendor/lib/new.sh", "in a submodule: vendor/lib/inner/inner.txt")
    git(user, "merge", worktree.branch)
    assert "vendor/lib/new.sh" in await why_kept(place, worktree)

    commit(worktree.path / "vendor/lib", {})
    evidence = await place.deliver(worktree)
    assert "a submodule commit that is nowhere else: vendor/lib" in evidence.left_out
    assert git(user, "rev-parse", f"{worktree.branch}:vendor/lib") == status


@pytest.mark.usefixtures("with_submodule")
async def test_an_untouched_submodule_keeps_no_worktree(place):
    assert await why_kept(place, await place.prepare_by_path()) is None


@pytest.mark.usefixtures("with_submodule")
async def test_a_submodule_that_the_user_lacks_is_named_as_is_what_is_written_there(place, user):
    git(user, "clone", user, clone := place.root / "origins/clone")
    worktree = await place.prepare_by_path(repository=str(clone))
    assert "submodules are empty" in worktree.warnings[0]
    assert "vendor/lib" in worktree.warnings[0]

    write(worktree.path, {"vendor/lib/lib.sh": "echo mine"})
    assert (await place.deliver(worktree)).left_out == ("in a submodule: vendor/lib/lib.sh",)
    assert "vendor/lib/lib.sh" in await why_kept(place, worktree)


@pytest.mark.usefixtures("with_submodule")
async def test_a_mirror_takes_its_submodules_from_their_mirrors(place, user):
    for name in ("app", "library"):
        await update_mirror(place.root, f"acme/{name}", str(user.with_name(name)))
    worktree = await place.prepare(head_sha=git(user, "rev-parse", "HEAD"))

    assert (worktree.path / "vendor/lib/lib.sh").exists()
    assert worktree.warnings[0].endswith("vendor/lib/inner.")


@pytest.mark.usefixtures("with_lfs")
@pytest.mark.parametrize("committer", ["evex", "agent without the filter"])
async def test_an_lfs_file_has_its_content_and_a_new_one_arrives_as_a_pointer(place, user, committer):
    age(user)
    worktree = await place.prepare_by_path()
    assert (worktree.edits_left_out, (worktree.path / "old.bin").read_text()) == (False, "old content")
    write(worktree.path, {"new.bin": LARGE})
    if committer != "evex":
        git(worktree.path, "add", "new.bin")
        git(worktree.path, "commit", "-m", "Raw")
        assert (await place.evidence(worktree)).violations == ("committed without its filter: new.bin",)
        assert "unfiltered content of new.bin" in await place.worktrees.publish(worktree)
    age(worktree.path)

    evidence = await place.deliver(worktree)

    assert (evidence.changed_files, evidence.dirty, evidence.violations) == (("new.bin",), False, ())
    assert LARGE.encode() not in all_objects(user)
    assert await place.run(worktree, "touch *.bin; wc -c < new.bin; git status -s; git diff") == "3000000\n"
    git(user, "merge", worktree.branch)
    git(user, "lfs", "fsck")
    assert (user / "new.bin").read_text() == LARGE


@pytest.mark.usefixtures("with_lfs")
async def test_an_lfs_object_that_is_missing_or_forged_is_named(place, user):
    worktree = await place.prepare_by_path()
    write(worktree.path, {"new.bin": LARGE})
    await place.worktrees.commit(worktree, "Add")
    for store in (user / ".git", worktree.mirror):
        for file in store.glob("lfs/objects/*/*/*"):
            file.write_text("forged")

    assert await place.worktrees.publish(worktree) == "the LFS object of new.bin is missing"
    other = await place.prepare_by_path("other")
    assert "only pointers" in other.warnings[0]
    assert (other.path / "old.bin").read_text().startswith("version https://git-lfs")


@pytest.mark.usefixtures("with_crypt")
@pytest.mark.parametrize(
    "act",
    [
        "true",
        "git add -A && git commit -m One && echo more > more && git add -A && git commit -m Two",
        "git add -A && git commit -m One && git rm -q --cached conf/b.env && git commit -m Two",
        "echo > .gitattributes",
        "echo > .gitattributes && git add -A && git commit -m One",
    ],
)
async def test_a_secret_under_git_crypt_is_held_back_and_flagged(place, user, act):
    age(user)
    worktree = await place.prepare_by_path()
    assert not worktree.edits_left_out
    assert "conf/** are left out of commits" in worktree.warnings[0]
    write(worktree.path, {"conf/b.env": "KEY=MARKER", "conf/a.env": "KEY=MARKER-too", "code": "1"})
    sh(worktree.path, act)

    evidence = await place.deliver(worktree)

    assert b"MARKER" not in all_objects(user)
    assert git(user, "show", f"{worktree.branch}:code") == "1"
    assert git(user, "diff", "--name-only", "main", worktree.branch, "--", "conf") == ""
    assert {entry.rpartition(" ")[2] for entry in evidence.left_out} == {"conf/a.env", "conf/b.env"}
    assert (evidence.dirty, (worktree.path / "conf/b.env").read_text()) == (True, "KEY=MARKER")
    await place.deliver(worktree)
    assert b"MARKER" not in all_objects(user)


@pytest.mark.usefixtures("with_crypt")
async def test_the_users_own_encrypted_files_pass_through_a_merge(place, user):
    worktree = await place.prepare_by_path()
    commit(worktree.path, {"code": "1"})
    commit(user, {"conf/c.env": "KEY=new"})
    await place.prepare_by_path("other")
    git(worktree.path, "merge", "--no-edit", "main")
    head = git(worktree.path, "rev-parse", "HEAD")

    assert (await place.deliver(worktree)).head_sha == head


async def test_a_filter_from_the_users_own_attributes_counts(place, user):
    write(user, {".git/info/attributes": "*.key filter=vault\n"})
    worktree = await place.prepare_by_path()
    write(worktree.path, {"a.key": "MARKER"})

    assert (await place.deliver(worktree)).left_out == ("under the filter vault, which EVEX does not run: a.key",)


@pytest.mark.parametrize(
    "options", [["--filter=blob:none"], ["--filter=tree:0"], ["--sparse"], ["--filter=blob:none", "--sparse"]]
)
async def test_partial_and_sparse_clones_work(place, user, options):
    for key in ("allowFilter", "allowAnySHA1InWant"):
        git(user, "config", f"uploadpack.{key}", "true")
    git(user, "checkout", "-b", "other")
    commit(user, {"theirs.txt": "theirs\n"})
    git(user, "checkout", "main")
    commit(user, {"README.md": "second\n", "docs/far.md": "far\n"})
    git(user, "clone", *options, user.as_uri(), clone := place.root / "origins/clone")

    worktree = await place.prepare_by_path(repository=str(clone))
    write(worktree.path, {"README.md": "third\n", "docs/new.md": "new\n"})
    evidence = await place.deliver(worktree)

    assert (worktree.edits_left_out, evidence.violations, evidence.dirty) == (False, (), False)
    assert bool(worktree.warnings) == (len(options) == 2)
    assert git(clone, "diff", "--name-only", "main", worktree.branch).split() == ["README.md", "docs/new.md"]
    assert await place.run(worktree, "cat README.md docs/new.md; git status -s") == "third\nnew\n"
    reviewer = await place.prepare_by_path("reviewer", repository=str(clone), branch="other", read_only=True)
    assert (reviewer.path / "theirs.txt").read_text() == "theirs\n"
    assert "+theirs" in await place.worktrees.diff(reviewer, 5000)
    assert "-second" in git(reviewer.path, "diff", "main")


async def test_a_partial_clone_whose_remote_is_away_says_so(place, user):
    git(user, "config", "uploadpack.allowFilter", "true")
    first = place.sample.head
    commit(user, {"README.md": "second\n"})
    git(user, "clone", "--filter=blob:none", user.as_uri(), clone := place.root / "origins/clone")
    user.rename(user.with_name("gone"))

    await place.prepare_by_path("head", repository=str(clone))
    with pytest.raises(EvexError, match=r"OBJECTS_MISSING.*Check that commit out there once"):
        await place.prepare_by_path(repository=str(clone), head_sha=first)


@pytest.mark.parametrize("way", ["prepare", "prepare_by_path"])
async def test_reftable_works(place, user, either_git, way):
    if either_git == "system":
        pytest.skip("it is too old")
    git(user, "tag", "v1")
    git(user, "refs", "migrate", "--ref-format=reftable")
    git(place.sample.mirror, "fetch", "--tags", "origin")
    git(place.sample.mirror, "refs", "migrate", "--ref-format=reftable")
    worktree = await getattr(place, way)()
    git(worktree.path, "checkout", "-b", "switched")
    await place.worktrees.restore(worktree)
    write(worktree.path, {"a": "1"})

    evidence = await place.deliver(worktree)

    assert (evidence.changed_files, evidence.violations, worktree.edits_left_out) == (("a",), (), False)
    assert git(user if worktree.from_path else worktree.mirror, "rev-parse", worktree.branch) == evidence.head_sha
    assert (await place.run(worktree, "git describe --tags")).startswith("v1-1-")
    assert (await getattr(place, way)("reader", read_only=True)).detached
    with pytest.raises(EvexError, match="BRANCH_IN_USE"):
        await getattr(place, way)(
            "again", branch="main" if worktree.from_path else worktree.branch, head_sha=evidence.head_sha
        )


@pytest.mark.parametrize(
    ("content", "attributes"),
    [
        ("one\r\ntwo\n", "* text eol=crlf"),
        ("one\r\n", "* text eol=lf"),
        ("$Id: x $\n", "* ident"),
        (LARGE * 3, "a filter=lfs"),
    ],
    ids=["mixed", "crlf", "ident", "raw under lfs"],
)
async def test_a_file_committed_in_a_form_that_its_attributes_forbid_is_no_edit(place, user, content, attributes):
    (user / "a").write_bytes(content.encode())
    commit(user, {})
    write(user, {".gitattributes": attributes})
    git(user, "add", ".gitattributes")
    git(user, "commit", "-m", "From now on")
    age(user)

    worktree = await place.prepare_by_path()
    age(worktree.path)
    write(worktree.path, {"new": "1\n"})
    evidence = await place.deliver(worktree)

    assert (worktree.edits_left_out, evidence.changed_files, evidence.dirty) == (False, ("new",), False)


@pytest.mark.parametrize("setting", ["core.autocrlf", "core.fileMode"])
async def test_a_checkout_that_is_clean_by_its_own_settings_has_no_edits(place, user, setting):
    git(user, "config", setting, str(setting == "core.autocrlf"))
    sh(user, "rm README.md && git checkout README.md" if setting == "core.autocrlf" else "chmod +x README.md")
    age(user)
    assert not (await place.prepare_by_path()).edits_left_out


async def test_a_folder_may_become_a_link_but_no_link_is_committed_that_leads_nowhere_in_a_clone(place, user):
    commit(user, {"docs/a.md": "1"})
    worktree = await place.prepare_by_path()
    sh(worktree.path, "mv src lib && ln -s lib src && rm -r docs && ln -s /etc docs")
    sh(worktree.path, 'touch a.log && ln -s a.log ignored && ln -s ../child/lib around && ln -s "$PWD/lib" absolute')

    evidence = await place.deliver(worktree)

    changes = git(user, "diff", "--name-status", "--no-renames", "main", worktree.branch)
    assert changes.split() == ["A", "lib/app.py", "A", "src", "D", "src/app.py"]
    assert set(evidence.left_out) == {
        *(f"a link out of the worktree: {name}" for name in ("docs", "around", "absolute")),
        *("a link to an ignored path: ignored", "replaced by a link: docs/a.md", "ignored: a.log"),
    }
    sh(worktree.path, "git add ignored && git commit -m Mine")
    assert (await place.evidence(worktree)).violations == ("committed a link to an ignored path: ignored",)


async def test_a_lock_that_a_killed_git_left_is_taken_over(place, user):
    worktree = await place.prepare_by_path()
    write(worktree.path, {"a": "1"})
    locks = [folder / "refs/heads/evex/child.lock" for folder in (worktree.mirror, user / ".git")]
    for lock in (*locks, worktree.mirror / "worktrees/child/HEAD.lock"):
        write(lock.parent, {lock.name: ""})
        os.utime(lock, (time.time() - 2.8, time.time() - 2.8))

    assert (await place.deliver(worktree)).head_sha == git(user, "rev-parse", "evex/child") != worktree.base_sha


async def test_a_mirror_is_fetched_despite_such_locks(place, user):
    head = commit(user, {"a": "1"})
    write(place.sample.mirror, {"refs/remotes/origin/main.lock": "", "config.lock": ""})
    os.utime(place.sample.mirror / "refs/remotes/origin/main.lock", (0, 0))

    assert git(await update_mirror(place.root, "acme/app", str(user)), "rev-parse", "origin/main") == head


async def test_a_refused_call_keeps_no_edits_for_the_next(place, user):
    write(user, {"README.md": "first"})
    with pytest.raises(EvexError, match="UNKNOWN_CHECK"):
        await place.prepare_by_path(include_edits=True, checks=["typo"])
    write(user, {"README.md": "second"})

    assert ((await place.prepare_by_path(include_edits=True)).path / "README.md").read_text() == "second"


async def test_a_commit_has_the_identity_that_the_user_has_in_that_repository(place, user):
    work = "[user]\nemail = me@work.example\n"
    shared = f'[user]\nname = "Zoë \\"Z\\" B"\nemail = me@home.example\n[includeIf "gitdir:{user}/"]\npath = work\n'
    write(Path.home(), {".gitconfig": shared, "work": work})
    worktree = await place.prepare_by_path()
    write(worktree.path, {"a": "1"})
    await place.deliver(worktree)

    assert (
        git(user, "log", "-1", "--format=%an %ae %ce", worktree.branch) == 'Zoë "Z" B me@work.example me@work.example'
    )


@pytest.mark.usefixtures("with_crypt")
async def test_a_mission_can_start_from_the_users_edits(place, user):
    git(user, "lfs", "install", "--local", "--skip-repo")
    commit(user, {".gitattributes": "conf/** filter=git-crypt\n*.bin filter=lfs -text\n"})
    write(user, {"README.md": "edited", "staged": "1", "new/a.bin": LARGE, "x.log": "1", "conf/b.env": "MARKER"})
    sh(user, "git add staged && rm src/app.py")
    before = git(user, "status", "--short"), (user / ".git/index").read_bytes()

    worktree = await place.prepare_by_path(repository=str(user / "new"), include_edits=True)
    assert await place.prepare_by_path(repository=str(user / "new"), include_edits=True) == worktree
    assert (
        sh(worktree.path, "cat README.md staged; wc -c < new/a.bin; ls x.log src conf/b* 2> /dev/null; true")
        == "edited13000000"
    )
    assert (worktree.edits_left_out, "conf/b.env" in worktree.warnings[0]) == (False, True)
    write(worktree.start, {"own": "1"})
    evidence = await place.deliver(worktree)

    assert (evidence.changed_files, len(evidence.commits)) == (("new/own",), 1)
    assert (user / ".git/index").read_bytes() == before[1]
    assert git(user, "status", "--short") == before[0]
    assert b"MARKER" not in all_objects(user)
    with pytest.raises(EvexError, match="FOLDER_MISSING"):
        await place.prepare_by_path("other", repository=str(user / "new"))
    with pytest.raises(EvexError, match="INVALID_CHECKOUT"):
        await place.prepare_by_path("other", include_edits=True, head_sha=place.sample.head)


@pytest.mark.usefixtures("with_lfs")
@pytest.mark.parametrize(
    ("act", "name"),
    [
        ("mkdir 'a b'; mv ../large 'a b/é.bin'", "a b/é.bin"),
        ("echo '*.psd filter=lfs -text' > src/.gitattributes; mv ../large src/a.psd", "src/a.psd"),
        ("printf '[attr]big filter=lfs -text\\n*.iso big' >> .gitattributes; mv ../large a.iso", "a.iso"),
        ("mv ../large plain; git add plain; git mv plain moved.bin", "moved.bin"),
    ],
)
async def test_a_file_arrives_as_a_pointer_however_it_came_under_lfs(place, user, act, name):
    worktree = await place.prepare_by_path()
    write(worktree.path.parent, {"large": LARGE})
    sh(worktree.path, act)

    assert not (await place.deliver(worktree)).left_out

    assert LARGE.encode() not in all_objects(user)
    git(user, "merge", worktree.branch)
    assert (user / name).read_text() == LARGE


@pytest.mark.usefixtures("with_crypt")
@pytest.mark.parametrize("then", ["true", "git add -A; git commit -m Mine"])
@pytest.mark.parametrize(
    "act",
    [
        "mkdir -p conf/a/b; echo MARKER > 'conf/a/b/é f'",
        "echo '*.key filter=git-crypt-ops' > src/.gitattributes; echo MARKER > src/a.key",
        "printf '[attr]secret filter=sops\\n*.pem secret' >> .gitattributes; echo MARKER > a.pem",
        "echo '* -filter' > conf/.gitattributes; echo MARKER > conf/b.env",
    ],
)
async def test_a_secret_is_held_back_however_it_came_under_a_filter(place, user, act, then):
    worktree = await place.prepare_by_path()
    sh(worktree.path, f"{act}; {then}")

    assert any("under the filter" in entry for entry in (await place.deliver(worktree)).left_out)
    assert b"MARKER" not in all_objects(user)


@pytest.mark.parametrize(
    ("act", "seen"),
    [
        ("rm -r src; echo file > src", "cat src"),
        ("rm README.md; mkdir README.md; echo folder > README.md/a", "cat README.md/a"),
        ("rm link; mkdir link; echo own > link/app.py", "cat link/app.py src/app.py"),
    ],
)
async def test_a_path_may_change_its_kind(place, user, act, seen):
    (user / "link").symlink_to("src")
    commit(user, {})
    worktree = await place.prepare_by_path()
    sh(worktree.path, act)

    assert not (await place.deliver(worktree)).left_out

    git(user, "merge", worktree.branch)
    assert sh(user, seen) == sh(worktree.path, seen)


@pytest.mark.parametrize("name", ["packed-refs.lock", "worktrees/child/index.lock", "refs/tags/v2.lock"])
async def test_other_locks_of_a_killed_git_hold_up_nothing(place, user, name):
    git(user, "tag", "v1")
    worktree = await place.prepare_by_path()
    write(worktree.mirror, {name: ""})
    os.utime(worktree.mirror / name, (0, 0))
    sh(user, "git tag -d v1; git tag v2")
    write(worktree.path, {"a": "1"})

    assert (await place.deliver(worktree)).head_sha != worktree.base_sha
    assert git((await place.prepare_by_path("next")).path, "tag") == "v2"


@pytest.mark.parametrize(
    "act",
    [
        "echo 'a working-tree-encoding=UTF-16' > .gitattributes; printf '\\377\\376a\\0' > a;"
        " git add -A; git commit -m A",
        "ln -s src link; git add -A; git commit -m A; git config core.symlinks false; rm link; git checkout link",
        "echo mine > README.md; git update-index --skip-worktree README.md",
        "git config core.splitIndex true; git update-index --split-index --index-version 4",
        "git sparse-checkout set --sparse-index none",
    ],
)
async def test_a_checkout_that_git_calls_clean_has_no_edits(place, user, act):
    sh(user, act)
    age(user)
    assert git(user, "status", "--short") == ""
    assert not (await place.prepare_by_path()).edits_left_out


@pytest.mark.parametrize(
    ("config", "variables", "expected"),
    [
        ("[user]\nname = U\nemail = u@x\n[author]\nname = A\n[committer]\nemail = c@x", {}, "A u@x U c@x"),
        ("[user]\nname = U", {"EMAIL": "e@x"}, "U e@x U e@x"),
        ("[user]\nname = U\nemail = u@x", {"GIT_AUTHOR_EMAIL": "another@project"}, "U u@x U u@x"),
        ("", {"GIT_AUTHOR_NAME": "A", "GIT_AUTHOR_EMAIL": "a@x"}, "A a@x A a@x"),
    ],
)
async def test_the_identity_may_come_from_wherever_git_takes_it(place, user, monkeypatch, config, variables, expected):
    write(Path.home(), {".gitconfig": config})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    worktree = await place.prepare_by_path()
    write(worktree.path, {"a": "1"})
    await place.deliver(worktree)

    assert git(user, "log", "-1", "--format=%an %ae %cn %ce", worktree.branch) == expected
