"""`python -m benchmarks [NAME...]` runs each `bench_NAME.py`: an async generator `figures()` of `Figure`s.

`python -m benchmarks live ...` compares harnesses on a real model instead.
"""

import importlib
import sys
from pathlib import Path

import anyio

from benchmarks.live import comparison


async def main(names):
    print("| Measure | Roundpen | Beside | Ratio | Target |\n|---|---|---|---|---|")
    missed = 0
    for name in names:
        async for figure in importlib.import_module(f"benchmarks.bench_{name}").figures():
            print(figure, flush=True)
            missed += not figure.is_met
    print(f"\nTargets missed: {missed}")


if __name__ == "__main__":
    everything = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    if sys.argv[1:2] == ["live"]:
        anyio.run(comparison.main, sys.argv[2:])
    else:
        anyio.run(main, sys.argv[1:] or everything)
