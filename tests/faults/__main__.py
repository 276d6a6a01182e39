import argparse
import asyncio
import json
import sys
import tempfile
from pathlib import Path

from tests.faults.idle import idle_run
from tests.faults.run import fault_run

parser = argparse.ArgumentParser(description="Run Child turns under faults, with one gateway and with two.")
parser.add_argument("--turns", type=int, default=200)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--acp", action="store_true", help="Children are Codex ACP agents, not native ones")
parser.add_argument("--watched", type=int, default=200, help="Children in the idle run; 0 leaves it out")
options = parser.parse_args()

failed = False
with tempfile.TemporaryDirectory(prefix="evex-faults-") as scratch:
    for replicas in (1, 2):
        folder = Path(scratch, f"{replicas}-gateways")
        result = asyncio.run(
            fault_run(folder, turns=options.turns, replicas=replicas, seed=options.seed, acp=options.acp)
        )
        print(json.dumps({"gateways": replicas, **result}), flush=True)
        failed |= bool(result["lost"] or result["repeated"] or result["run_twice"])
    if options.watched:
        result = asyncio.run(idle_run(Path(scratch, "idle"), children=options.watched, seconds=60))
        print(json.dumps(result))
        failed |= result["requests"] > 0 or result["watched"] != options.watched
sys.exit(failed)
