"""How often made-up entries get different ranks, and how long a large board takes to rank.

python benchmarks/ranks.py
"""

import time
from collections.abc import Iterator

import numpy as np

from arena.ranking.boards import Board, rank_all
from arena.store.records import UNDEFENDED, BoardInfo, Entry, Match, Role
from arena.store.roster import Roster
from arena.tracks.activations.track_info import describe

PAIRS, GROUPS, IMAGE_SPREAD = 1000, 16, 0.1
INFO = BoardInfo(id="0", name="", accuracy_budget=3, tracks=[describe("activations", {}, "mse", 0)])
RANDOM = np.random.default_rng(0)


def _matches(name: str, error: float, seeds: int, spread: float) -> Iterator[Match]:
    images = RANDOM.normal(0, IMAGE_SPREAD, GROUPS)
    for seed in range(seeds):
        samples = error * (RANDOM.lognormal(0, spread) + images)
        yield Match(
            track="activations",
            defense=name,
            attack="attack",
            seed=seed,
            status="done",
            scores={"accuracy": 0.9, "mse": float(samples.mean()), "baseline_mse": 1.0},
            samples=samples.tolist(),
        )


def _roster(errors: list[float], seeds: int, spread: float) -> Roster:
    names = [UNDEFENDED, *map(str, range(1, len(errors)))]
    roles: dict[str, Role] = dict.fromkeys(names, "defense")
    roles["attack"] = "attack"
    entries = [Entry(role=role, version=name, label=name) for name, role in roles.items()]
    own = zip(names, errors, strict=True)
    return Roster(entries, [m for name, error in own for m in _matches(name, error, seeds, spread)])


def _ranked(roster: Roster) -> Board:
    return rank_all(INFO, roster)[0]


def main() -> None:
    for spread in (0.1, 0.2):
        for seeds in (1, 3):
            for ratio in (1.0, 1.25, 1.5, 2.0):
                rosters = (_roster([0.01, 0.01 * ratio], seeds, spread) for _ in range(PAIRS))
                share = np.mean([not _ranked(roster).rows[0]["tied"] for roster in rosters])
                print(f"spread {spread}, {seeds} seeds, ratio {ratio}: {share:.1%} separated")
    for count in (200, 2000):
        seconds = []
        for _ in range(5):
            roster = _roster(RANDOM.uniform(0.001, 0.05, count).tolist(), 3, 0.1)
            start = time.process_time()
            _ranked(roster)
            seconds.append(time.process_time() - start)
        print(f"{count:,} entries: {min(seconds):.3f} s")


if __name__ == "__main__":
    main()
