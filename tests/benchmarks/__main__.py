import argparse
import resource
import tempfile
from pathlib import Path

import uvloop

from tests.benchmarks.environments import environments
from tests.benchmarks.messages import messages, soak
from tests.benchmarks.missions import missions
from tests.benchmarks.scale import scale
from tests.benchmarks.shim import shim
from tests.benchmarks.turns import turns
from tests.benchmarks.workboard import workboards

GROUPS = {group.__name__: group for group in (messages, missions, environments, shim, turns, workboards, scale, soak)}


async def report(names):
    print("| Measure | EVEX | Baseline | Ratio | Target | |\n|---|--:|--:|--:|--:|---|")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="evex-") as folder:
            async for figure in GROUPS[name](Path(folder).resolve()):
                print(figure.as_row(), flush=True)


parser = argparse.ArgumentParser(description="Measure EVEX beside its baselines.")
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; by default all")
options = parser.parse_args()
if unknown := set(options.groups) - GROUPS.keys():
    parser.error(f"there is no group {min(unknown)!r}")
_, most = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
uvloop.run(report(options.groups or GROUPS))
