import sqlite3
import stat

import pytest

from evex.core.errors import EvexError
from evex.system import database
from evex.system.database import FILE_NAME, Database
from evex.system.events import Events

pytestmark = pytest.mark.anyio


@pytest.fixture
def migrations(tmp_path):
    (tmp_path / "migrations").mkdir()
    (tmp_path / "migrations/010_a.sql").write_text("CREATE TABLE a (x); INSERT INTO a VALUES (1);")
    return tmp_path / "migrations"


async def tables(state, migrations):
    db = Database(migrations)
    async with db.opened(state):
        return await db.read(lambda db: {row[0] for row in db.execute("SELECT tbl_name FROM sqlite_master")})


async def test_a_migration_is_backed_up_and_whole_or_not_at_all(tmp_path, migrations):
    state = tmp_path / "state"
    await tables(state, migrations)
    (migrations / "005_b.sql").write_text("DROP TABLE a; nonsense;")
    with pytest.raises(EvexError, match="STORAGE_FAILED"):
        await tables(state, migrations)
    (migrations / "005_b.sql").write_text("ALTER TABLE a RENAME TO b")
    assert await tables(state, migrations) == {"b", "migrations"}
    backup = state / f"{FILE_NAME}.before-005_b"
    assert sqlite3.connect(backup).execute("SELECT x FROM a").fetchall() == [(1,)]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (state, state / FILE_NAME, backup)] == [0o700, 0o600, 0o600]


async def test_a_newer_or_damaged_database_is_refused_untouched(tmp_path, migrations):
    await tables(tmp_path, migrations)
    (migrations / "010_a.sql").unlink()
    for content, code in (((tmp_path / FILE_NAME).read_bytes(), "STATE_TOO_NEW"), (b"junk" * 999, "STORAGE_FAILED")):
        (tmp_path / FILE_NAME).write_bytes(content)
        with pytest.raises(EvexError, match=code):
            await tables(tmp_path, migrations)
        assert (tmp_path / FILE_NAME).read_bytes() == content


async def test_one_process_owns_it(tmp_path, migrations, monkeypatch):
    monkeypatch.setattr(database, "TAKEOVER_SEC", 0)
    async with Database(migrations).opened(tmp_path):
        with pytest.raises(EvexError, match="STATE_IN_USE"):
            await tables(tmp_path, migrations)


async def test_an_event_exists_and_wakes_only_if_its_change_commits(tmp_path):
    db = Database()
    events = Events(db)

    def append(connection, subject):
        events.append(connection, project="p", subject=subject, kind="K", data={"n": 1})
        if subject == "failing":
            raise KeyError

    def subjects(connection):
        return [subject for (subject,) in connection.execute("SELECT subject FROM events ORDER BY id")]

    async with db.opened(tmp_path):
        change = events.next_change()
        with pytest.raises(KeyError):
            await db.write(lambda connection: append(connection, "failing"))
        assert (change.is_set(), await db.read(subjects)) == (False, [])
        await db.write(lambda connection: [append(connection, subject) for subject in "aba"])
        assert (change.is_set(), await db.read(subjects)) == (True, ["a", "b", "a"])
