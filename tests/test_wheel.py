"""The built wheel, used from outside the checkout as the docs say."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support import ROOT, is_settled, require_weights, tiny_reference

pytestmark = pytest.mark.slow
BRIEFLY = "--images photos --victims 4 -a linear"


class Installation:
    """An environment that has the wheel, and borrows the dependencies of this one."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env", symlinks=True)
        packages = sysconfig.get_path("purelib", "venv", {"base": folder / "env"})
        Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        path = f"{folder / 'env' / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self.environment = os.environ | {"PATH": path, "PYTHONPATH": "", "HF_HUB_OFFLINE": "1"}
        self.wheel = self.install(ROOT)

    def install(self, project):
        source = self.folder / "sources" / project.name
        ignored = shutil.ignore_patterns(".*", "*.egg-info", "arena-out", "build", "dist")
        shutil.copytree(project, source, symlinks=True, ignore=ignored)
        subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
        (wheel,) = source.glob("dist/*.whl")
        self.shell(f"python -m pip install --no-index --no-deps --ignore-installed '{wheel}'")
        return wheel

    def shell(self, script):
        command = ["bash", "-euc", script]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, script + done.stdout + done.stderr
        return done.stdout

    def follow(self, text):
        """Run each block of a page, or save it if its first line names a file."""
        outputs = []
        for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", text, re.M | re.S):
            if language == "sh":
                outputs.append(self.shell(code))
            elif named := re.match(r"# (\w+\.py)\n", code):
                Path(named[1]).write_text(code)
            else:
                Path("snippet.py").write_text(code)
                outputs.append(self.shell("python snippet.py"))
        return "".join(outputs)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("wheel"))


def test_the_wheel_holds_every_source_file_and_is_what_runs(installed):
    sources = {
        Path("" if folder == "arena" else "arena", path.relative_to(ROOT)).as_posix()
        for folder in ("arena", "attacks", "defenses", "leaderboards")
        for path in (ROOT / folder).rglob("*")
        if path.is_file()
        and not any(part.startswith((".", "__pycache__")) for part in path.relative_to(ROOT).parts)
    }
    with zipfile.ZipFile(installed.wheel) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources
    home = installed.shell("python -c 'import arena.attacks as a; print(a.__file__)'")
    assert home.startswith(str(installed.folder))


def test_the_students_walk_beside_her_own_attacks_and_defenses(installed):
    Path("defenses").mkdir()
    for decoy in ("attacks.py", "defenses/__init__.py"):
        Path(decoy).write_text("raise RuntimeError('this is hers')")
    page = (ROOT / "docs" / "your-defense.md").read_text()
    Path("brief.toml").write_text(
        'extends = "smoke"\ndefenses = ["ressfl"]\nattacks = ["refiner", "gmi", "brepmi", "sdar"]'
    )
    # The first run alone starts Ray, which would take most of the others' time.
    page = page.replace("run quickstart --plugin", "run quickstart --serial --plugin")
    output = installed.follow(page.replace("quickstart", "brief.toml"))
    assert "channel_drop: ok" in output
    _, sweep, *_ = re.findall(r"^\d+ stages: (\d+) run, \d+ cached, 0 failed$", output, re.M)
    # For each strength: its release, refiner, and brepmi, which queries through it, each with its
    # scoring. The other attacks bypass it.
    assert int(sweep) == 2 * (1 + 2 * 2)
    board = json.loads(installed.shell("arena board --format json"))
    assert all(map(is_settled, board))
    names = [row["defense"] for row in board]
    assert "ressfl" in names
    assert sum(name.startswith("channel_drop") for name in names) == 4
    (tuned,) = (row for row in board if row["defense"] == "channel_drop(strength=tune)")
    assert 0 <= tuned["parameters"]["strength"] <= 0.95
    assert list(Path("arena-out/plots").glob("*curves.pdf"))
    tables = {path.stem: path.read_text() for path in Path().glob("*.tex")}
    assert r"channel\_drop(strength=tune) &" in tables["table"]
    assert "Bytes sent" in tables["costs"]
    assert r"Defense & rescale & in\_training &" in tables["ablation"]
    assert [row[0] for row in re.findall(r"^\d &", tables["cuts"], re.M)] == list("111222333")
    drawn = {path.stem.removeprefix("activations-") for path in Path("figures").iterdir()}
    assert drawn >= {"trade-off", "pictures", "across-model.cut"}
    assert {"model.pt2", "scores.csv"} < {path.name for path in Path("artifact").iterdir()}


def test_the_walk_of_a_defense_that_learns_its_message(installed):
    page = (ROOT / "docs" / "plugins.md").read_text()
    section = page.partition("### Learning the message")[2].partition("\n## ")[0]
    output = installed.follow(section.replace("quickstart", "smoke -a linear --serial"))
    assert "codec: ok" in output
    assert output.endswith(" 0 failed\n")
    board = json.loads(installed.shell("arena board --format json"))
    assert {row["defense"] for row in board} >= {"codec", "vq(codes=tune)"}


def test_the_walk_of_a_model_that_was_trained_elsewhere(installed):
    page = (ROOT / "docs" / "trained-model.md").read_text()
    Path("brief.toml").write_text('extends = "smoke"\nattacks = ["linear"]\nmodel.width = 0.5')
    page = page.replace("run quickstart", "run --serial quickstart", 1)
    output = installed.follow(page.replace("quickstart", "brief.toml"))
    assert "Absent, trained(" in output
    board = json.loads(installed.shell("arena board --format json"))
    hers = {row["defense"]: row for row in board if "trained_elsewhere" in row["flags"]}
    assert len(hers) == 4 and all(row["rank"] for row in board)
    named, passed = hers["trained(model='my_model:load')"], hers["trained(model=<modules>)"]
    assert named["accuracy"] == passed["accuracy"] > 0.5


def test_the_engineers_walk(installed):
    require_weights()
    page = (ROOT / "docs" / "audit.md").read_text()
    page = re.sub(r"## 5\..*?\n## ", "## ", page, flags=re.S)  # test_audit_weights.py runs it.
    # A small ViT that needs no download, and one short attack where the defaults take minutes.
    Path("vit.py").write_text(
        "import timm, torch\ndef build():\n    torch.manual_seed(0)\n"
        "    return timm.models.VisionTransformer(num_classes=0, embed_dim=96, depth=2)\n"
    )
    page = page.replace("timm/vit_small_patch16_224.dino", "vit:build")
    page = page.replace("enumerate(photos)", "enumerate(photos[:4])")  # This leaves 49 tiles.
    output = installed.follow(re.sub(r"--images photos (--victims 4|-a linear)", BRIEFLY, page))
    shallow, deep = json.loads(Path("arena-out/audit.json").read_text())
    assert (shallow["severity"], shallow["shape"]) == ("recognisable", [64, 56, 56])
    assert deep["linkage_found"] and deep["detail"] < shallow["detail"]
    plain, noisy = json.loads(Path("embedding/audit.json").read_text())
    assert plain["linkage_found"] and noisy["tuned"]["scale"] > 0
    assert "was not enough" in output and "exit status 3" in output
    plain, noisy = json.loads(Path("own/audit.json").read_text())
    assert plain["mse"] < noisy["mse"]


def test_the_walk_from_a_new_file_to_a_verified_record(installed):
    with (tiny_reference() / "tiny.toml").open("a") as protocol:
        protocol.write("[activations]\nepochs = []\n")  # Each track costs a start of Ray.
    installed.shell("arena reference play tiny --records records -d topk --publish --serial")
    page = (ROOT / "docs" / "reference-board.md").read_text().partition("## Maintaining")[0]
    page = page.replace("-d 'ressfl(weight=tune)'", "-d topk")
    page = re.sub(r"arena reference (play|verify|site)", r"\g<0> --records records", page)
    page = page.replace("digits-v2 --plugin", "tiny --plugin")
    # `verify` keeps Ray, which it starts once for each track in one process.
    output = installed.follow(page.replace("--by", "--serial --by"))
    assert output.count("On the board: ") == 2
    board = json.loads(installed.shell("arena reference show tiny --records records --format json"))
    assert {row["defense"] for row in board if row["rank"]} == {
        "none",
        "topk",
        "jitter(strength=tune)",
    }
    for role, name in (("defense", "jitter"), ("attack", "neighbours")):
        assert f"{role} was entered by Your name" in Path(f"site/{role}-{name}.html").read_text()


def test_an_installed_package_brings_its_defense(installed):
    assert "quantize" not in installed.shell("arena list")
    installed.install(ROOT / "examples" / "arena-quantize")
    output = installed.shell("arena run smoke -a linear -d 'quantize(step=2)'")
    assert "quantize(step=2.0)" in output
    assert re.search(r"(\d+) stages: \1 run, 0 cached, 0 failed\n$", output)
