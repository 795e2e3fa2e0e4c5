"""What the arena adds to each stage: scheduling, the store, MLflow, the report and the board.

python benchmarks/stages.py 100 1000
"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

PLUGINS = """
from dataclasses import dataclass
from arena import Attack
from arena import register

@register("trivial")
@dataclass
class Trivial(Attack):
    number: int = 0

    def run(self, view, ctx):
        return view.auxiliary[: len(view.activations)]
"""
ATTACKS = 12  # Each is scored in a stage of its own, and each defense has a release stage.


def seconds(folder: str, *arguments: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "arena", *arguments]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    print("stages  run (s)  per stage  rerun (s)  board (s)")
    for wanted in map(int, sys.argv[1:]):
        defenses = wanted // (2 * ATTACKS + 1)
        run = ["run", "smoke", "--plugin", "trivial.py"]
        run += ["-d", f"laplace(scale={list(range(1, defenses))})"]
        run += ["-a", f"trivial(number={list(range(ATTACKS))})"]
        with TemporaryDirectory() as folder:
            Path(folder, "trivial.py").write_text(PLUGINS)
            first, again, board = (seconds(folder, *words) for words in (run, run, ["board"]))
            stages = len(list(Path(folder).glob("arena-out/store/stages/*.json")))
        print(f"{stages:6} {first:8.1f} {first / stages:10.3f} {again:10.1f} {board:10.2f}")


if __name__ == "__main__":
    main()
