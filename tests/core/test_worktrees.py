import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evex.core.errors import EvexError
from evex.core.worktrees import MAX_EVIDENCE_CHARS, CheckResult, Commit, Evidence, outside, require_branch_name


@given(st.lists(st.sampled_from([*"aa/.-@{ ~*é", ".lock", "HEAD"]), max_size=4).map("".join))
def test_branch_names_agree_with_git(name):
    valid = subprocess.run(["git", "check-ref-format", f"refs/heads/{name}"]).returncode == 0
    if valid and name not in ("HEAD", "@") and not name.startswith("-"):
        require_branch_name(name)
    else:
        with pytest.raises(EvexError, match="INVALID_BRANCH"):
            require_branch_name(name)


@pytest.mark.parametrize(
    ("pattern", "covered", "not_covered"),
    [
        ("src", "src/a/b.py", "src2/a.py"),
        ("./src/", "src/a.py", "lib/src/a.py"),
        ("*.md", "README.md", "docs/a.md"),
        ("**/*.md", "README.md", "a.mdx"),
        ("src/**/test_*.py", "src/a/b/test_c.py", "src/a/c.py"),
        ("app/[id]", "app/[id]/page.tsx", "app/page.tsx"),
    ],
)
def test_allowed_paths(pattern, covered, not_covered):
    assert outside([covered, not_covered], [pattern]) == [not_covered]


@pytest.mark.parametrize("text", ["x" * 120, "😀\n" * 60])
def test_evidence_stays_within_its_bound(text):
    evidence = Evidence(
        base_sha="a" * 64,
        head_sha="b" * 64,
        commits=[Commit(sha="c" * 64, subject=text)] * 50,
        changed_files=[text] * 500,
        violations=[text * 9] * 500,
        checks=[CheckResult(name=f"check{n}", passed=False, exit_code=1, output=text * 99) for n in range(16)],
    ).bounded(total_commits=70)

    assert len(json.dumps(evidence.model_dump())) <= MAX_EVIDENCE_CHARS
    assert len(evidence.commits) + evidence.omitted["commits"] == 70
    assert evidence.violations
