"""What a run will cost, and what a preset holds. Stages here run on a clock that counts work."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub as hub
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from arena import ActivationView, Attack, Context, Defense
from arena.cli import list as listing
from arena.cli.main import main
from arena.data import decoding
from arena.data.named import Cifar10
from arena.dry_run import DryRun
from arena.engine.planning import metering
from arena.engine.planning.rehearsal import Rehearsal
from arena.engine.protocol.loading import load_protocol, preset_names
from arena.engine.runners.forecast import forecast
from arena.engine.runners.job import requests_of
from arena.models import pretrained

TICK = 1e-4


@pytest.fixture
def clock(monkeypatch):
    """It moves by a tick for each row of a tensor that `erfinv` gets, and by nothing else."""

    class Clock(TorchDispatchMode):
        now = 0.0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.erfinv.default:
                self.now += TICK * len(args[0])
            return func(*args, **(kwargs or {}))

    with Clock() as counting:
        monkeypatch.setattr(metering, "time", SimpleNamespace(thread_time=lambda: counting.now))
        yield


@dataclass
class Ticking(Attack):
    per_victim: bool = False

    def run(self, view: ActivationView, ctx):
        for _ in ctx.repeat(5000):
            (view.activations if self.per_victim else torch.zeros(3)).erfinv()
        return view.auxiliary[:1].expand(len(view.activations), -1, -1, -1)


@dataclass
class Fitting(Defense):
    def fit(self, client, data):
        for _ in Context().repeat(700):
            torch.zeros(1).erfinv()

    def release(self, z, x):
        return z


def test_the_estimate_follows_steps_images_and_what_a_defense_adds(arena, clock):
    attacks = [Ticking(), Ticking(per_victim=True)]
    plan = arena.prepare([Fitting()], attacks, activations__images=50, data__test=50).plan
    rehearsal = Rehearsal(list(plan.groups), requests_of(plan.resolved.protocol.resources, False))
    ticks = [rehearsal.cost(stage).seconds / TICK for stage in plan.open if stage.kind == "attack"]
    assert ticks == pytest.approx([5000 * 3, 5000 * 50, 5000 * 3 + 700, 5000 * 50 + 700])
    assert not arena.out.exists()


def test_a_loop_that_cannot_be_cut_short_is_left_out_and_named(arena, clock):
    @dataclass
    class Endless(Attack):
        def run(self, view: ActivationView, ctx):
            while True:
                torch.zeros(50_000).erfinv()

    shown = "\n".join(forecast(arena.prepare([], [Endless()]).plan, DryRun(), serial=True))
    assert "Time:     over " in shown and "Endless against none" in shown


@pytest.mark.slow
def test_a_dry_run_names_its_downloads_and_fetches_and_writes_nothing(monkeypatch, capsys):
    def contact(*_, **__):
        pytest.fail("It tried to download")

    monkeypatch.setattr("torchvision.datasets.cifar.download_and_extract_archive", contact)
    monkeypatch.setattr(hub, "get_hf_file_metadata", contact)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda name, file: None)
    monkeypatch.setattr(Cifar10, "counts", (300, 100))
    Path("p.toml").write_text("""
        extends = "smoke"
        data.root = "root"
        classes.private = ["cat", "dog", "frog"]
        classes.evaluator = { name = "timm/test_resnet.r160_in1k", size = 16 }
    """)
    assert main(["run", "p.toml", "--data", "cifar10", "-d", "none", "-a", "gmi", "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert "CIFAR10 (170.0 MB)" in shown and "timm/test_resnet.r160_in1k (1.9 MB)" in shown
    assert "Time:     about " in shown and re.search(r"Disk: +about 17\d\.\d MB", shown)
    assert [path.name for path in Path().iterdir()] == ["p.toml"]
    assert pretrained._weights.cache_info().currsize == 0  # A real run must not get made-up ones.


@pytest.mark.parametrize(("most", "made_up"), [(100, False), (10, True)])
def test_a_dry_run_caches_no_folder(monkeypatch, capsys, most, made_up):
    monkeypatch.setattr(decoding, "DRY_RUN_FILES", most)
    monkeypatch.setattr(decoding, "DRY_RUN_SAMPLE", 4)
    monkeypatch.setattr("arena.engine.runners.forecast.forecast", lambda *_: [])
    for index in range(60):
        Path(f"images/{index % 3}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (12, 12), index).save(f"images/{index % 3}/{index}.png")
    run = ["run", "quickstart", "--data", "images", "-d", "none", "-a", "linear", "--dry-run"]
    assert main(run) == 0
    shown = capsys.readouterr()
    assert ("Made-up" in shown.out) == made_up and "Found 60 images of 1×32×32" in shown.err
    assert not Path("arena-out").exists()


def test_a_listed_preset_is_the_same_protocol_in_one_file(capsys):
    for name in preset_names():
        listing.main(name)
        Path("listed.toml").write_text(shown := capsys.readouterr().out)
        assert shown.startswith("# ") and "extends" not in tomllib.loads(shown)
        listed = load_protocol("listed.toml", {"data.root": load_protocol(name).data.root})
        assert listed.model_dump() == load_protocol(name).model_dump()
    assert main(["list", "ressfl-table2"]) == 0
    assert capsys.readouterr().out.startswith("# ResSFL's Table 2")
    assert main(["list", "resfl"]) == 2 and "Did you mean 'ressfl'" in capsys.readouterr().err
