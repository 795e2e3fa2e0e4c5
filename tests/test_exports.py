"""What a defense costs the client, and taking a row's model and images out."""

import csv
import io
import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from arena import Defense, InputError, check, register, results, tournament
from arena.cli.main import main
from arena.engine.planning.resolution import Choices
from arena.engine.tournament import Tournament
from arena.exporting.programs import program
from arena.exporting.rebuilding import Client
from fake_device import ELSEWHERE, FakeDevice
from support import DEEP_AND_NARROW, ROOT, rows, write_plugin

FILES = {"model.pt2", "client.pt2", "server.pt2", "model.safetensors"}
FILES |= {"reconstructions.npz", "scores.csv", "protocol.toml", "row.json"}


def exported():
    return {path.name for path in Path("to").glob("[!.]*")}


@dataclass
class Bytes(Defense):
    """Sends every other row and column, as four-bit integers."""

    in_training: bool = False
    bits_per_value = 4

    def release(self, z, x):
        self.size = z.shape[2:]
        return (4 * z[..., ::2, ::2]).round().clamp(0, 15).to(torch.uint8)

    def server_restore(self, sent):
        return F.interpolate(sent / 4, self.size)


def test_rows_count_what_crosses_the_cut(arena):
    @dataclass
    class Half(Defense):
        def release(self, z, x):
            return z.half()

    defenses = ["bottleneck(channels=1)", "laplace", Half(), Bytes(), Bytes(in_training=True)]
    played = rows(arena.play(defenses, data__size=16, **DEEP_AND_NARROW))
    values = 8 * 4 * 4
    assert {name: row["bytes_sent"] for name, row in played.items()} == {
        "none": 4 * values,
        "laplace": 4 * values,
        "bottleneck(channels=1)": 4 * values // 8,
        "Half": 2 * values,
        "Bytes": values // 4 // 2,
        "Bytes(in_training=true)": values // 4 // 2,
    }
    macs = 9 * (1 * 4 * 16 * 16 + 4 * 8 * 8 * 8)
    assert (played["none"]["cut"], played["none"]["client_macs"]) == (2, macs)
    assert played["bottleneck(channels=1)"]["client_macs"] == macs + 9 * 8 * 4 * 4
    assert played["none"]["training_time"] == played["laplace"]["training_time"] == 1
    own, plain = (played[n]["training_seconds"] for n in ("bottleneck(channels=1)", "none"))
    assert played["bottleneck(channels=1)"]["training_time"] == own / plain != 1
    check(Bytes(in_training=True))


def test_what_the_server_throws_away_still_leaks_and_bits_cannot_be_feigned(arena):
    @dataclass
    class Smuggler(Defense):
        def release(self, z, x):
            self.shape = z.shape[1:]
            return (255 * x).to(torch.uint8).flatten(1)

        def server_restore(self, sent):
            return torch.zeros(len(sent), *self.shape)

    @dataclass
    class Liar(Defense):
        bits_per_value = 1

        def release(self, z, x):
            return z + torch.randn_like(z)

    played = rows(arena.play([Smuggler(), Liar()], ["linear", "optimize"], data__limit=500))
    assert played["Smuggler"]["mse"] < played["Smuggler"]["baseline_mse"] / 4
    assert "bits_per_value is 1" in played["Liar"]["reason"]
    with pytest.raises(InputError, match="must be the last"):
        arena.prepare([Bytes() + Liar()])


def test_python_gives_the_measured_model_and_every_seeds_images(arena, capsys):
    @register("keyed")
    @dataclass
    class Keyed(Defense):
        in_training = True

        def setup(self, ctx):
            self.key = torch.randperm(ctx.model.cut_shape[0])

        def release(self, z, x):
            return z[:, self.key]

    settings = {"training.epochs": 6, "data.limit": 500}
    choices = {"defenses": ["keyed", "laplace", Bytes()], "attacks": ["linear"], "data": arena.data}
    found = tournament("smoke", **choices, settings=settings, seeds=2, out=arena.out, serial=True)
    test = Tournament("smoke", settings, Choices(**choices), arena.out).plan.resolved.splits["test"]
    matches, board = found.matches().set_index(["defense", "seed"]), found.board()
    for label, seed in (("keyed", 1), ("Bytes", 0), ("none", 1)):
        right = found.model(label, seed=seed)(test.floats()).argmax(1) == test.labels
        assert right.double().mean().item() == matches.accuracy[label, seed]
    assert "secret anew" not in capsys.readouterr().err
    later = results(arena.out)
    for row in board.itertuples():
        images, scores = later.reconstructions(row.defense), later.per_image(row.defense)
        assert images["originals"].shape == (2 * 12, 1, 12, 12)
        errors = np.square(images["originals"] - images["reconstructions"]).mean((1, 2, 3))
        assert errors.mean() == pytest.approx(row.mse, rel=1e-4)
        assert scores.mse.tolist() == pytest.approx(errors.tolist(), rel=1e-4)
    noisy = later.model("laplace")
    assert not torch.equal(noisy(test.floats()), noisy(test.floats()))
    with pytest.raises(InputError, match="passed from Python"):
        later.model("keyed")


@pytest.mark.slow
def test_a_program_runs_on_either_device_and_names_no_file():
    class Keyed(Defense):
        key = torch.tensor([2.0, 3.0]).view(2, 1, 1)

        def release(self, z, x):
            with torch.autocast("cpu", enabled=False):  # This makes a graph within the graph.
                ramp = torch.arange(z.shape[-1], device=z.device)
            return (z * self.key + ramp + torch.tensor([1.0]).to(z.device)).half()

    client, x = Client(torch.nn.Conv2d(1, 2, 3), [Keyed()]), torch.rand(3, 1, 6, 6)
    content = program(client, lambda count: torch.rand(count, 1, 6, 6))
    assert b".py" not in content and str(ROOT).encode() not in content
    loaded = torch.export.load(io.BytesIO(content)).module()
    torch.testing.assert_close(loaded(x), client(x))
    with FakeDevice(), torch.no_grad():
        there = loaded.to(ELSEWHERE)(x.to(ELSEWHERE))
        assert there.device == ELSEWHERE
        torch.testing.assert_close(there.cpu(), client(x))


@pytest.mark.slow
def test_the_exported_model_runs_without_the_arena_and_the_protocol_replays_nothing(arena, capsys):
    write_plugin("hers.py", "return z + torch.randn(len(z), *z.shape[1:])")
    write_plugin("frozen.py", "import random; return z + random.random()", name="frozen")
    play = ["run", "smoke", "--serial", "-a", "linear", "--plugin", "hers.py", "--plugin"]
    assert main([*play, "frozen.py", "-d", "bottleneck+hers", "-d", "frozen"]) == 0
    assert main(["export", "-d", "bottleneck+hers", "--to", "to"]) == 0
    assert exported() == FILES
    script = """if True:
        import sys, torch
        sys.modules["arena"] = sys.modules["hers"] = None
        model, client, server = (
            torch.export.load(f"to/{name}.pt2").module() for name in ("model", "client", "server")
        )
        for count in (1, 2, 33):
            x = torch.rand(count, 1, 12, 12)
            torch.manual_seed(0); whole = model(x)
            torch.manual_seed(0); assert torch.allclose(whole, server(client(x)), atol=1e-5)
            assert whole.shape == (count, 5) and not torch.equal(whole, model(x))
        torch.manual_seed(0); print(model(torch.ones(1, 1, 12, 12))[0].tolist())
    """
    done = subprocess.run([sys.executable, "-I", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ours = results().model("bottleneck+hers")
    torch.manual_seed(0)
    assert json.loads(done.stdout) == pytest.approx(
        ours(torch.ones(1, 1, 12, 12))[0].tolist(), 1e-4
    )
    row = json.loads(Path("to/row.json").read_text())["row"]
    with Path("to/scores.csv").open() as file:
        assert np.mean([float(r["mse"]) for r in csv.DictReader(file)]) == pytest.approx(row["mse"])
    capsys.readouterr()
    assert main(["run", "to/protocol.toml", "--serial"]) == 0
    assert ": 0 run" in capsys.readouterr().out

    assert main(["export", "-d", "frozen", "--to", "to"]) == 1
    assert "frozen has no model.pt2, client.pt2. " in capsys.readouterr().err
    assert exported() == FILES - {"model.pt2", "client.pt2"}


@pytest.mark.slow
def test_a_first_store_gives_its_model_and_says_what_to_replay(arena, capsys):
    release = ROOT / "tests" / "fixtures" / "release-1"
    shutil.copytree(release, ".", dirs_exist_ok=True)
    shutil.copytree(release / "store", "arena-out/store")
    Path("old.py").touch()  # The store names this file of hers too.
    assert main(["export", "-d", "laplace+topk", "--to", "to"]) == 1
    assert "classifier.weight" in load_file("to/model.safetensors")
    assert exported() == FILES - {
        "reconstructions.npz",
        "scores.csv",
    }
    command = capsys.readouterr().err.partition("Run: arena ")[2].splitlines()[0]
    assert main([*shlex.split(command), "--serial"]) == 0
    assert main(["export", "-d", "laplace+topk", "--to", "to"]) == 0
    assert results().board().set_index("defense").bytes_sent["laplace+topk"] > 0
