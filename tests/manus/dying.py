"""Runs `evex`, and kills it after the given number of commits, counted from the one that reserves money."""

import os
import signal
import sys

from evex.cli import main
from evex.system.database import Database

if __name__ == "__main__":
    left, write = [int(sys.argv.pop(1))], Database.write

    async def write_or_die(database, change):
        def counted(db):
            before = db.total_changes
            result = change(db)
            if db.total_changes > before and db.execute("SELECT 1 FROM ledger").fetchone():
                left[0] -= 1
                if not left[0]:
                    db.execute("COMMIT")
                    os.kill(os.getpid(), signal.SIGKILL)
            return result

        return await write(database, counted)

    Database.write = write_or_die
    main()
