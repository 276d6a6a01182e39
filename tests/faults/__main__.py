import argparse
import asyncio
import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.faults.audit import FAULTS
from tests.faults.idle import idle_run
from tests.faults.local_run import local_fault_run
from tests.faults.run import fault_run

RUNS = {
    "one-gateway": lambda folder, **how: fault_run(folder, replicas=1, acp=options.acp, **how),
    "two-gateways": lambda folder, **how: fault_run(folder, replicas=2, acp=options.acp, **how),
    "local-host": local_fault_run,
}

parser = argparse.ArgumentParser(description="Run Child turns under faults, and audit what their Mains received.")
parser.add_argument("--turns", type=int, default=200)
parser.add_argument("--seed", type=int, nargs="+", default=[1], help="each run is made once for each seed")
parser.add_argument("--run", choices=RUNS, nargs="+", default=list(RUNS))
parser.add_argument("--acp", action="store_true", help="Children on OpenHands are Codex ACP agents, not native ones")
parser.add_argument("--watched", type=int, default=200, help="Children in the idle run; 0 leaves it out")
options = parser.parse_args()

failed, scratch = False, Path(tempfile.mkdtemp(prefix="evex-faults-"))
try:
    for seed in options.seed:
        for name in options.run:
            result = asyncio.run(RUNS[name](scratch / f"{name}-{seed}", turns=options.turns, seed=seed))
            print(json.dumps({"run": name, "seed": seed, **result}), flush=True)
            failed |= any(map(result.get, FAULTS))
    if options.watched:
        result = asyncio.run(idle_run(scratch / "idle", children=options.watched, seconds=60))
        print(json.dumps(result))
        failed |= result["requests"] > 0 or result["watched"] != options.watched
    if not failed:
        shutil.rmtree(scratch)
finally:
    if scratch.exists():
        print(f"The logs are in {scratch}.", file=sys.stderr)
sys.exit(failed)
