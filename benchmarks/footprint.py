"""Wall time, CPU time and peak memory of a command and all its processes (Linux).

python benchmarks/footprint.py [--beside CHECKOUT] arena run quickstart

With --beside, the command runs in an empty folder, once for that checkout and once for this one.
"""

import argparse
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil


def measure(command: list[str], checkout: Path | None = None, folder: str | None = None) -> float:
    """Print the command's footprint, and return its CPU seconds."""
    environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    start, peak, spent = time.perf_counter(), 0, {}
    root = psutil.Popen(command, cwd=folder, env=environment)
    while root.poll() is None:
        memory = 0
        with suppress(psutil.Error):
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error):
                    spent[process.pid] = sum(process.cpu_times()[:2])
                    memory += process.memory_full_info().pss  # Shared pages count once.
        peak = max(peak, memory)
        time.sleep(1)
    if root.returncode:
        sys.exit(root.returncode)
    wall, cpu = time.perf_counter() - start, float(sum(spent.values()))
    print(f"{wall:.0f} s, {cpu:.0f} CPU seconds, peak {peak / 1e6:.0f} MB", file=sys.stderr)
    return cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if not given.beside:
        measure(given.command)
        return
    seconds = []
    for checkout in (given.beside, Path(__file__).parents[1]):
        with TemporaryDirectory() as folder:
            seconds.append(measure(given.command, checkout.resolve(), folder))
    print(f"This checkout takes {seconds[1] / seconds[0]:.2f} of the CPU time.", file=sys.stderr)


if __name__ == "__main__":
    main()
