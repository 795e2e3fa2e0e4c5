"""`refiner` beside that of another checkout and beside a plain decoder, on one trained client.

python benchmarks/refiners.py PRESET [DEFENSE] --steps 700 [--plain 150] [--beside CHECKOUT 3200]

The other checkout gets this one's weights and images, so the defense must keep no other state.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from plain_decoder import PlainDecoder
from victims import Victim, add_arguments, victim_of

from arena.attacks.refiner import Refiner

# This runs in the other checkout, which builds the client with its own code.
PROGRAM = """
import argparse, dataclasses, json, sys, torch
from arena.attacks.refiner import Refiner
from victims import victim_of

given, folder, steps = json.loads(sys.argv[1])
victim = victim_of(argparse.Namespace(**given | {"out": f"{folder}/out"}))
view = victim.view
weights, originals, seen = torch.load(f"{folder}/victim.pt", weights_only=True)
view.client.load_state_dict(weights)
victim = dataclasses.replace(victim, view=dataclasses.replace(view, **seen), originals=originals)
victim.attacked_by(Refiner(steps=1))
print(json.dumps(victim.attacked_by(Refiner(steps=steps))))
"""


def elsewhere(victim: Victim, given: argparse.Namespace) -> tuple[float, float]:
    checkout, steps, view = Path(given.beside[0]).resolve(), int(given.beside[1]), victim.view
    assert isinstance(view.client, torch.nn.Module)
    seen = {"activations": view.activations, "auxiliary": view.auxiliary}
    path = os.pathsep.join(map(str, (checkout, checkout / "benchmarks")))
    with TemporaryDirectory() as folder:
        torch.save((view.client.state_dict(), victim.originals, seen), f"{folder}/victim.pt")
        command = [sys.executable, "-P", "-c", PROGRAM, json.dumps([vars(given), folder, steps])]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path})
    error, seconds = json.loads(output.splitlines()[-1])
    return error, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, images=None)
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--plain", type=int, metavar="STEPS")
    parser.add_argument("--beside", nargs=2, metavar=("CHECKOUT", "STEPS"))
    given = parser.parse_args()
    victim = victim_of(given)
    victim.attacked_by(Refiner(steps=1))  # This warms torch up.
    error, seconds = victim.attacked_by(Refiner(steps=given.steps))
    print(f"refiner(steps={given.steps}): MSE {error:.6f} in {seconds:.1f} s", flush=True)
    rivals = {}
    if given.plain:
        rivals["the plain decoder"] = victim.attacked_by(PlainDecoder(given.plain))
    if given.beside:
        rivals[given.beside[0]] = elsewhere(victim, given)
    for name, (theirs, taken) in rivals.items():
        ratios = f"{theirs / error:.2f} times the error in {taken / seconds:.2f} times the time"
        print(f"{name}: MSE {theirs:.6f} in {taken:.1f} s, {ratios}")


if __name__ == "__main__":
    main()
