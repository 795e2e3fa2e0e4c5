"""A cluster that the user started, with an S3 server as the store."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from pyarrow import fs

import arena
from arena.store.output import last_played
from support import ARENA, ROOT, background, board_json, cli, kill_tree, program, wait_for

pytestmark = pytest.mark.slow

# Stalls on its first node until the test has killed that node.
PLUGIN = """
import os, time
from dataclasses import dataclass
from pathlib import Path
from arena import Defense
from arena import register
import fake_device, sibling, torch

if "NODE" in os.environ:
    fake_device.pretend_cuda(fake_device.FakeDevice(), torch.device("cpu"))

@register("hers")
@dataclass
class Hers(Defense):
    def loss(self, step):
        if "NODE" in os.environ and step.progress >= 0.5:
            mark = Path(os.environ["MARKS"], "stalled")
            if not mark.exists():
                mark.with_suffix(".new").write_text(os.environ["NODE"])
                mark.with_suffix(".new").rename(mark)
                time.sleep(600)
        return sibling.WEIGHT * step.z.mean()
"""
MODEL = """
from pathlib import Path
import sibling, torch
from torch import nn

class Client(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + sibling.WEIGHT

def load():
    client = Client(1, 4, 3, 2)
    client.load_state_dict(torch.load(Path(__file__).with_name("client.pt")))
    return client, nn.Sequential(nn.Flatten(), nn.Linear(100, 5))
"""


class Steering:
    def __init__(self, process):
        self.process = process
        self.address = self._await()[1]

    def _await(self):
        return next(line.split() for line in self.process.stdout if line.startswith("ready"))

    def tell(self, verb, argument):
        print(verb, json.dumps(argument), file=self.process.stdin, flush=True)
        self._await()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        process = psutil.Popen(
            [sys.executable, "-P", Path(__file__).with_name("cluster.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=home,
            env=os.environ | {"HOME": str(home), "RAY_TMPDIR": scratch, "RAY_worker_niceness": "0"},
        )
        try:
            yield Steering(process)
        finally:
            kill_tree(process)


@pytest.fixture
def s3(tmp_path):
    """The URI of a bucket on a SeaweedFS server."""
    (tmp_path / "weed").mkdir()
    identity = {"name": "test", "credentials": [{"accessKey": "key", "secretKey": "hush"}]}
    Path("s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    with ExitStack() as held:  # All at once, or one port may be handed out twice.
        ports = {
            f"{service}.port{kind}": held.enter_context(
                socket.create_server(("127.0.0.1", 0))
            ).getsockname()[1]
            for service in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
    command = [program("weed"), "server", "-s3", "-s3.config=s3.json", "-dir=weed", "-ip=127.0.0.1"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"]
    endpoint = f"127.0.0.1:{ports['s3.port']}"

    def make_bucket():
        try:
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
        except OSError:
            return False
        options = {"scheme": "http", "region": "us-east-1", "allow_bucket_creation": True}
        bucket = fs.S3FileSystem(
            access_key="key", secret_key="hush", endpoint_override=endpoint, **options
        )
        bucket.create_dir("arena")
        return True

    with background([*command, *(f"-{k}={v}" for k, v in ports.items())], "weed.log"):
        wait_for(make_bucket)
        yield f"s3://key:hush@arena/store?endpoint_override={endpoint}&scheme=http&region=us-east-1"


def test_a_lost_node_changes_nothing_on_the_board(cluster, s3, tmp_path, digits, monkeypatch):
    for index, gpu in enumerate("46"):
        env = {"CUDA_VISIBLE_DEVICES": gpu, "NODE": str(index), "MARKS": str(tmp_path)}
        cluster.tell("add", {"num_cpus": 1, "num_gpus": 1, "env": env})
    mine = Path("driver only")
    mine.mkdir()
    (mine / "hers.py").write_text(PLUGIN)
    shutil.copy(Path(__file__).with_name("fake_device.py"), mine)
    (mine / "sibling.py").write_text("WEIGHT = 0.1\n")
    (mine / "model.py").write_text(MODEL)
    torch.save(torch.nn.Conv2d(1, 4, 3, 2).state_dict(), mine / "client.pt")
    np.savez(
        mine / "own.npz", images=digits.pixels[::10].numpy(), labels=digits.labels[::10].numpy()
    )
    run = ["run", "smoke", "--plugin", mine / "hers.py", "--data", mine / "own.npz", "-d", "hers"]
    run += ["-d", "topk", "-a", "l0", "-a", "linear", "--set", "resources.checkpoint_seconds=0"]
    run += ["-d", f'trained(model="{mine}/model.py:load")', "--set", "activations.epochs=[]"]
    # The GPUs are only declared, and a machine that has real ones must not use them here.
    cli(*run, "--serial", "--out", "calm", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})

    with background(
        [*ARENA, *run, "--address", cluster.address, "--set", f"store={s3}"], "log"
    ) as driver:
        wait_for(lambda: "Joining Ray" in Path("log").read_text())
        shutil.rmtree(mine)  # From here on, only the driver has her code, weights and images.
        wait_for(
            lambda: Path("stalled").exists() and Path("log").read_text().count(" against ") >= 4
        )
        lost = int(Path("stalled").read_text())
        cluster.tell("kill", lost)
        assert driver.wait(300) == 0, Path("log").read_text()

    assert "Trying train hers again" in Path("log").read_text()
    assert "hush" not in Path("arena-out/last.json").read_text()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    assert board_json() == board_json("--out", "calm")
    assert any("trained_elsewhere" in row["flags"] for row in board_json())
    assert not Path("arena-out/store").exists()
    played = last_played("arena-out")
    records = [
        played.output.results.stage_result(key) for m in played.roster.matches for key in m.stages
    ]
    gpus = {record.label: record.machine["gpus"] for record in records}
    assert gpus["train hers"] == "46"[1 - lost] and set(gpus.values()) <= set("46")
    assert "hush" not in Path("arena-out/report.html").read_text()


def test_an_unfit_cluster_is_refused_before_any_work(cluster, s3, tmp_path):
    run = ["run", "smoke", "-a", "linear", "-d", "none", "--address", cluster.address]
    cluster.tell("add", {"num_cpus": 1, "env": {}})
    assert "which no node has" in cli(*run, "--set", "resources.train.cpu=2", status=2).stderr

    # Only the driver has the keys to this store.
    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "hush"}
    keyless = f"store={s3.replace('key:hush@', '')}"
    assert (
        "cannot use the store"
        in cli(*run, "--set", keyless, status=2, env=os.environ | keys).stderr
    )

    other = tmp_path / "other" / "arena"
    shutil.copytree(Path(arena.__file__).parent, other)
    with (other / "errors.py").open("a") as source:
        source.write("# Another release.\n")
    cluster.tell("add", {"num_cpus": 1, "env": {"PYTHONPATH": str(other.parent)}})
    assert "but this machine has" in cli(*run, status=2).stderr
    assert not Path("arena-out/last.json").exists()


def test_an_address_where_nothing_answers_is_refused():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert (
            "No Ray cluster answers" in cli("run", "smoke", "--address", address, status=2).stderr
        )


def recipe(heading):
    """The first block of code under this heading of the docs."""
    section = (ROOT / "docs" / "clusters.md").read_text().partition(f"## {heading}\n")[2]
    return section.split("```")[1].partition("\n")[2]


def test_the_slurm_recipe_gives_each_node_its_cores_and_one_token(tmp_path):
    stand_ins = """
        scontrol() { echo a b; }; getent() { echo "address-of-$2"; }; sleep() { wait; }
        openssl() { echo secret; }; srun() { echo "$RAY_AUTH_TOKEN $*"; }; arena() { echo "$*"; }
    """
    job = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "SLURM_CPUS_PER_TASK": "16"}
    shown = subprocess.check_output(["bash", "-c", stand_ins + recipe("Slurm")], env=job, text=True)
    head, worker, driver = shown.splitlines()
    assert head.startswith("secret -N1 -n1 -c 16 -w a ray start --head ")
    assert worker.startswith("secret -N1 -n1 -c 16 -w b ray start --address=address-of-a:6379 ")
    assert "--address address-of-a:6379" in driver


def test_the_kuberay_recipe_has_kuberay_hand_out_the_token_for_our_ray():
    spec = yaml.safe_load(recipe("KubeRay"))["spec"]
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
