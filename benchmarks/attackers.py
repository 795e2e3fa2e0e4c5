"""Error against time for L0 to L3 and `refiner`, and how soon `refiner` matches the paper's L2.

python benchmarks/attackers.py PRESET [DEFENSE] [--seconds N] [--paper] --to FILE.json
python benchmarks/plot_attackers.py FIGURE.png FILE.json...

Each point is a run of its own, since every attack plans its rate for its budget. The budget grows
fourfold until a run takes --seconds. What is measured is added to the file.
"""

import argparse
import json
from pathlib import Path

from victims import Victim, add_arguments, victim_of

from arena.attacks.inverters import L0, L1, L2, L3
from arena.attacks.refiner import Refiner

ATTACKS = {"l0": L0, "l1": L1, "l2": L2, "l3": L3, "refiner": Refiner}
FIRST_STEPS, GROWTH = 40, 4


def curve(victim: Victim, name: str, most_seconds: float) -> list[tuple[int, float, float]]:
    victim.attacked_by(ATTACKS[name](steps=1))  # Warms torch up.
    points: list[tuple[int, float, float]] = []
    while not points or points[-1][2] < most_seconds:
        steps = FIRST_STEPS * GROWTH ** len(points)
        points.append((steps, *victim.attacked_by(ATTACKS[name](steps=steps))))
        print("{}(steps={}): MSE {:.5f} in {:.1f} s".format(name, *points[-1]), flush=True)
    return points


def race_the_paper(victim: Victim) -> tuple[float, float]:
    goal, allowed = victim.attacked_by(L2(recipe="paper"))
    print(f"l2(recipe=paper): MSE {goal:.5f} in {allowed:.1f} s", flush=True)
    for steps in (round(10 * 2 ** (level / 2)) for level in range(20)):
        error, seconds = victim.attacked_by(Refiner(steps=steps))
        if error <= goal:
            sooner = f"{allowed / seconds:.0f} times sooner"
            print(f"refiner(steps={steps}): MSE {error:.5f} in {seconds:.1f} s, {sooner}")
            break
    return goal, allowed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, images=None)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--attacks", nargs="*", choices=ATTACKS, default=list(ATTACKS))
    parser.add_argument("--paper", action="store_true", help="also train L2 by the paper's recipe")
    parser.add_argument("--title", help="for the figure")
    parser.add_argument("--to", type=Path, required=True)
    given = parser.parse_args()
    victim = victim_of(given)
    found = json.loads(given.to.read_text()) if given.to.exists() else {"curves": {}, "paper": None}
    found["title"] = given.title or found.get("title", given.preset)
    found["curves"] |= {name: curve(victim, name, given.seconds) for name in given.attacks}
    if given.paper:
        found["paper"] = race_the_paper(victim)
    given.to.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
