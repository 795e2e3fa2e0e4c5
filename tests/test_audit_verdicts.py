"""An audit's grades, its doubts, its gate and its cache."""

import csv
import io
import json
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from skimage import data
from test_audit_models import Apply, Net, chain
from torch import nn

from arena import Attack, Defense, InputError, LinkageView, audit, check, register
from arena.api.images import Images
from arena.auditing.grades.likeness import SCORES
from arena.auditing.grades.severity import grade_of
from arena.auditing.model.cuts import cut_at
from arena.cli.main import main
from arena.scoring.reconstructions import control_scores, measure
from arena.store.output import Output

QUICK = {"attacks": ["linear"], "victims": 4}


@pytest.fixture(scope="module")
def shared_out(tmp_path_factory):
    """Audits of the same model and images share their stages through this folder."""
    return tmp_path_factory.mktemp("audits")


def deaf():
    """It sends noise, whatever the image."""
    return chain(cut=Apply(lambda x: torch.randn(len(x), 8) + 0 * x.mean((1, 2, 3))[:, None]))


def textures(count):
    """Images that a model can tell apart by a few numbers, and that those do not rebuild."""
    ripples = torch.rand(count, 3, 16, 16) - 0.5
    return 0.5 + ripples * torch.rand(count, 3, 1, 1)


def stages():
    return {path.name for path in Path("arena-out/store/stages").glob("*.json")}


def labels():
    return [Output("arena-out").results.stage_result(Path(name).stem).label for name in stages()]


def test_pictures_get_the_grades_that_a_reader_would_give():
    photos = [data.astronaut(), data.chelsea(), data.coffee(), data.stereo_motorcycle()[0]]
    pixels = torch.stack(
        [torch.tensor(np.array(Image.fromarray(p).resize((64, 64)))) for p in photos]
    )
    victims = Images(pixels.permute(0, 3, 1, 2), torch.zeros(4).long())
    others = Images(torch.randint(256, (8, 3, 64, 64)).byte(), torch.zeros(8).long())
    scores, originals = SCORES, victims.floats()
    controls = control_scores(scores, others, victims)

    def grade(images):
        found = {name: measure(score, images, originals).summary for name, score in scores.items()}
        return grade_of(found | controls).name

    def blurred(side):
        return F.interpolate(F.adaptive_avg_pool2d(originals, side), 64, mode="bilinear")

    assert grade(originals) == grade(1 - originals.flip(3)) == "exact"
    assert grade(torch.cat([originals[:2], torch.rand(2, 3, 64, 64)])) == "exact"
    assert grade(blurred(21)) == "recognisable"
    assert grade(blurred(4)) == "coarse"
    assert grade(torch.rand_like(originals)) == "none"


def test_an_embedding_that_rebuilds_nothing_is_still_linkable():
    model = chain(spread=Apply(lambda x: x.flatten(2).std(2).log()))
    row = audit(model, "output", textures(256), **QUICK).iloc[0]
    assert (row.severity, row.doubts) == ("linkable", [])
    assert "verdict" not in row
    assert (row.linkage_gallery, row.linkage_chance, row.linkage_by) == (64, 1 / 64, "copy")
    assert row.linkage > 0.25


def test_people_are_linked_by_their_other_images():
    people = torch.arange(96) % 24
    images = torch.rand(96, 1, 16, 16)
    images[:, 0, 0, :5] = (people[:, None] >> torch.arange(5)) % 2  # A crop loses this corner.
    model = chain(corner=Apply(lambda x: x[:, 0, 0, :5]))
    row = audit(model, "output", (images, people), attacks=["linkage"]).iloc[0]
    assert (row.severity, row.linkage_by, row.linkage_gallery) == ("linkable", "label", 24)
    assert row.linkage > 0.9
    assert row.attribute > 0.8 > 0.1 > row.attribute_majority


@dataclass
class Shuffle(Defense):
    def setup(self, ctx):
        self.order = torch.randperm(64)

    def release(self, z, x):
        return z.flatten(1)[:, self.order].view_as(z)


def test_a_fixed_secret_does_not_stop_linkage(digits):
    images = digits.sample(128).pixels
    found = audit(Net(), "conv", images, defenses=[Shuffle()], attacks=["linkage"])
    assert min(found.linkage) > 0.4  # Chance is 1 in 32.
    assert found["flags"].tolist() == [[], ["secret"]]


def test_the_gallery_gives_no_answer_away(digits):
    @dataclass
    class ByPosition(Attack):
        def run(self, view: LinkageView, ctx):
            names = {field.name for field in fields(view)}
            assert names == {"activations", "gallery", "auxiliary", "alter", "encode", "client"}
            return torch.eye(len(view.activations))

    row = audit(Net(), "conv", digits.sample(200).pixels, attacks=[ByPosition()]).iloc[0]
    assert (row.errors, row.linkage_found) == ([], False)
    assert row.linkage < 0.15


def test_noise_is_graded_none_and_never_called_safe(digits):
    some = digits.sample(96)
    row = audit(deaf(), "cut", (some.pixels, some.labels), **QUICK).iloc[0]
    assert (row.severity, row.doubts) == ("none", [])
    assert not row.linkage_found and not row.attribute_found
    assert "safe" not in Path("arena-out/audit.html").read_text().replace("unsafe-inline", "")


@dataclass
class Crashes(Attack):
    def run(self, view, ctx):
        raise RuntimeError("out of memory")


@dataclass
class Slow(Attack):
    """Each doubling takes it nearer to a mere guess."""

    steps: int = 1
    budget_parameter = "steps"

    def run(self, view, ctx):
        for step in range(1, 4):
            ctx.log("objective", 1 / step)
        guess = view.auxiliary.mean(0).expand(len(view.activations), -1, -1, -1)
        return guess.lerp(torch.rand_like(guess), 0.7 / self.steps)


@dataclass
class Blind(Attack):
    def run(self, view: LinkageView, ctx):
        return torch.zeros(len(view.activations), len(view.gallery))


@pytest.mark.parametrize(
    ("attacks", "count", "doubt"),
    [
        (["linear", Crashes()], 64, "Crashes failed"),
        (["linear", Slow()], 64, "Slow was still improving"),
        (["linear"], 40, "too few images"),
        (["optimize(steps=1)"], 64, "no attack could rebuild the images from a known leak"),
        (["linear", Blind()], 64, "linkage could not match the images from a known leak"),
        (["linkage"], 64, "no attack tried to rebuild"),
    ],
)
def test_finding_nothing_with_an_effort_that_proves_nothing(
    digits, shared_out, attacks, count, doubt
):
    images = digits.sample(count).pixels
    row = audit(deaf(), "cut", images, attacks=attacks, victims=4, out=shared_out).iloc[0]
    assert row.severity == "inconclusive"
    assert doubt in " ".join(row.doubts)


def test_a_finding_stands_whatever_the_doubts(digits):
    row = audit(Net(), "conv", digits.sample(40).pixels, attacks=[Crashes()]).iloc[0]
    assert (row.severity, len(row.errors), len(row.doubts)) == ("linkable", 1, 2)


def test_an_exact_copy_spares_the_other_attacks_and_a_rerun_runs_nothing(digits, capsys):
    images, scale = digits.sample(40).pixels, [1.0]
    model = chain(conv=nn.Conv2d(1, 8, 2, 2), cut=Apply(lambda z: z * scale[0]))
    first = audit(model, "cut", images, victims=2)
    assert (first.severity[0], first.attack[0]) == ("exact", "linear")
    assert not [label for label in labels() if "refiner" in label or "optimize" in label]
    assert "Expect about" in capsys.readouterr().err
    before = stages()
    assert audit(model, "cut", images, victims=2).equals(first)
    assert stages() == before

    def misses_the_cache(**more):
        known = stages()
        audit(model, "cut", images, victims=2, attacks=["linkage"], **more)
        return stages() != known

    assert not misses_the_cache()
    assert misses_the_cache(preprocess=lambda x: 1 - x)
    scale[0] = 2.0  # As if forward() had been edited.
    assert misses_the_cache()
    model.conv.bias.data += 1
    assert misses_the_cache()


def test_an_interrupted_audit_resumes(digits):
    @dataclass
    class Interrupted(Attack):
        def run(self, view, ctx):
            if Path("stop").exists():
                raise KeyboardInterrupt
            return view.auxiliary[: len(view.activations)]

    arguments = Net(), "conv", digits.sample(40).pixels
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        audit(*arguments, attacks=[Interrupted()], victims=2)
    folder = Path("arena-out/store/stages")
    done = {name: (folder / name).stat().st_mtime_ns for name in stages()}
    assert any("linkage" in label for label in labels())
    Path("stop").unlink()
    assert audit(*arguments, attacks=[Interrupted()], victims=2).errors[0] == []
    assert done == {name: (folder / name).stat().st_mtime_ns for name in done}


def test_tune_finds_the_strongest_noise_that_keeps_the_agreement(digits):
    model, images = Net(lambda f, y: f), digits.sample(160).pixels
    chosen = []
    for wanted in (0.9, 0.4):
        spec = ["laplace(scale=tune(0.001, 10))"]
        found = audit(model, "output", images, defenses=spec, agreement=wanted, attacks=["linkage"])
        row = found.iloc[1]
        assert (row.agreement_of, row.tuned_for_agreement) == ("neighbours", wanted)
        assert row.agreement == pytest.approx(wanted, abs=0.15)
        chosen.append(row.tuned["scale"])
    assert chosen[1] > 3 * chosen[0]
    assert "was not enough" in Path("arena-out/audit.html").read_text()


@dataclass
class Helped(Attack):
    """It is blind to values below 2, so it rebuilds the images only behind a defense."""

    def run(self, view, ctx):
        return (view.activations - 2).clamp(0, 1)


@dataclass
class HelpedLinkage(Attack):
    def run(self, view: LinkageView, ctx):
        return -torch.cdist((view.activations - 2).clamp(0, 1).flatten(1), view.gallery.flatten(1))


@dataclass
class Lift(Defense):
    how: str

    def setup(self, ctx):
        self.generator = torch.Generator().manual_seed(1)

    def release(self, z, x):
        if "own generator" in self.how:
            z = z + 1e-3 * torch.rand(z.shape, generator=self.generator)
        if "unseeded" in self.how:
            z = z + 1e-3 * torch.tensor(np.random.default_rng().random(z.shape)).float()
        if "shape" in self.how:
            z = z + 1e-3 * torch.rand_like(x)
        if "mask" in self.how:
            z = z * (x > 0.05)
        return 2 + (z + x) / 2 if "image" in self.how else 2 + z


def lifted(digits, hows, out):
    images, defenses = digits.sample(72).pixels, [Lift(how) for how in hows]
    model, attacks = chain(cut=nn.Identity()), [Helped(), HelpedLinkage()]
    return audit(model, "cut", images, defenses=defenses, attacks=attacks, victims=4, out=out)


@pytest.mark.parametrize("how", ["shape", "own generator", "unseeded"])
def test_what_is_recovered_through_a_defense_counts_without_it(digits, shared_out, how):
    found = lifted(digits, [how], shared_out)
    assert found.severity.tolist() == ["exact", "exact"]
    assert found.linkage_found.all() and found.mse[0] == found.mse[1]
    assert found.evidence_from.tolist() == [[found.defense[1]], []]
    assert "rebuilt by Helped through Lift" in (shared_out / "audit.html").read_text()


def test_a_defense_that_reads_the_image_lends_no_evidence(digits, shared_out):
    hows = ["image", "image, unseeded", "mask, own generator"]
    found = lifted(digits, hows, shared_out)
    assert found.severity.tolist() == ["inconclusive", "exact", "exact", "exact"]
    assert (found.evidence_from[0], found.linkage_found[0]) == ([], False)


def test_near_duplicates_share_a_role_and_any_that_are_missed_are_named(monkeypatch):
    Path("images").mkdir()
    scenes = F.interpolate(torch.rand(24, 1, 8, 8), 32, mode="bicubic").clamp(0, 1)[:, 0]

    def named():
        return audit(chain(a=nn.Flatten()), "a", "images", attacks=["linkage"]).near_duplicates[0]

    for number, scene in enumerate(scenes):
        Image.fromarray((255 * scene).byte().numpy()).save(f"images/{number}.png")
    assert named() == []
    for number, scene in enumerate(scenes):
        Image.fromarray((200 * scene.flip(1)).byte().numpy()).save(f"images/{number}.jpg")
    assert named() == []
    monkeypatch.setattr("arena.auditing.run.grouped", lambda read: [read])
    pairs = [pair.split(" and ") for pair in named()]
    assert len(pairs) >= 4
    assert all(Path(ours).stem == Path(theirs).stem for ours, theirs in pairs)
    assert "near-duplicate" in Path("arena-out/audit.html").read_text()


@pytest.fixture
def command(digits):
    Path("net.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten())"
    )
    np.savez("images.npz", images=digits.sample(96).pixels.numpy())
    return shlex.split("audit --model net.py:build --images images.npz --victims 4 --cut 0")


def test_the_gate_judges_the_defended_rows_and_fails_when_in_doubt(command):
    linked, drowned = [*command, "-a", "linkage"], ["-d", "laplace(scale=1000)"]
    assert main(linked) == 0
    assert main([*linked, "--fail-on", "linkable"]) == 3
    assert main([*linked, "--fail-on", "coarse"]) == 3  # Nothing tried to rebuild.
    assert main([*linked, *drowned, "--fail-on", "exact"]) == 3
    summary = Path("arena-out/audit.html").read_text().partition("<table")[0]
    assert summary.count("no attack tried to rebuild") == summary.count("Every row may leak") == 1
    gate = [*command, "-a", "linear", *drowned, "--fail-on", "linkable"]
    assert main(gate) == 0
    page = Path("arena-out/audit.html").read_text()
    assert "of little use" in page and "gives away least" not in page
    assert "stopped only where a defense also ruined" in page and "No setting" not in page
    headings = set(re.findall(r"<th[^>]*>([^<]+)</th>", page)) - {"Notes"}
    assert all(f"<dt>{name}</dt>" in page or f"<li>{name}" in page for name in headings)
    assert main([*gate, "-d", "none"]) == 3
    assert main([*linked, "--device", "abacus"]) == main([*linked, "--agreement", "97"]) == 2


@pytest.mark.parametrize(
    ("attack", "doubt"),
    [
        ("linkage", "no attack tried to rebuild"),
        ("l0(steps=1)", "could rebuild the images from a known leak"),
    ],
)
def test_a_doubt_fails_the_gate_and_its_cure_finds_the_leak(command, capsys, attack, doubt):
    gate = [*command, "-a", attack, "--fail-on", "exact"]
    assert main(gate) == 3
    message = capsys.readouterr().err.partition("The gate at")[2]
    cure = re.search(rf"{doubt}[^(]*\(to settle it, add (.*?)\)", message)[1]
    assert "and may leak more" in message
    assert main([*gate, *shlex.split(cure)]) == 3
    assert "fails: “0” is exact\n" in capsys.readouterr().err


def test_an_improving_attack_gets_more_effort_and_then_a_cure_that_passes(command, capsys):
    @register("patient")
    @dataclass
    class Patient(Attack):
        """It improves until it has 8 steps."""

        steps: int = 1
        budget_parameter = "steps"

        def run(self, view, ctx):
            rebuilt = view.activations.view(-1, 1, 16, 16)
            return rebuilt.lerp(torch.rand_like(rebuilt), max(0, 0.6 - 0.075 * self.steps)).clamp(
                0, 1
            )

    @register("blur")
    @dataclass
    class Blur(Defense):
        def release(self, z, x):
            small = F.avg_pool2d(z.view(-1, 1, 16, 16), 2)
            return F.interpolate(small, 16, mode="bilinear").flatten(1) + 0.1 * torch.randn_like(z)

    gate = [*command, "-d", "blur", "--fail-on", "exact"]
    assert main([*gate, "-a", "linear", "-a", "patient"]) == 3
    cure = re.search("rebuild with (.*?) instead", capsys.readouterr().err)[1]
    assert cure == "-a linear -a 'patient(steps=8)'"
    assert main([*gate, *shlex.split(cure)]) == 0


def test_a_gain_that_the_held_out_images_miss_is_still_a_doubt(command, capsys):
    @register("lopsided")
    @dataclass
    class Lopsided(Attack):
        """More steps help only with the attacked images, which come first."""

        steps: int = 1
        budget_parameter = "steps"

        def run(self, view, ctx):
            sent = view.activations.view(-1, 1, 16, 16)
            noise = torch.rand(sent.shape, generator=torch.Generator().manual_seed(0))
            share = torch.full((len(sent), 1, 1, 1), 0.6)
            share[:4] /= self.steps
            return sent.lerp(noise, share).clamp(0, 1)

    main([*command, "-a", "lopsided", "--victims", "4", "--format", "json"])
    (row,) = json.loads(capsys.readouterr().out)
    assert any("lopsided was still improving" in doubt for doubt in row["doubts"])


def test_a_few_steps_do_not_pass_the_control():
    photo = torch.tensor(data.astronaut()).permute(2, 0, 1)[:, ::4, ::4]
    tiles = photo.unfold(1, 16, 16).unfold(2, 16, 16).permute(1, 2, 0, 3, 4).flatten(0, 1)
    model = chain(cut=nn.AdaptiveAvgPool2d(1))
    row = audit(model, "cut", tiles, attacks=["l0(steps=4)"], victims=4).iloc[0]
    assert row.severity in ("linkable", "coarse")
    assert "could rebuild the images from a known leak" in " ".join(row.doubts)


def test_a_doubt_about_the_cut_is_a_doubt_of_its_rows(digits, shared_out, monkeypatch):
    def doubted(*arguments):
        return replace(cut_at(*arguments), doubts=("its order is unknown",))

    monkeypatch.setattr("arena.auditing.run.cut_at", doubted)
    row = audit(deaf(), "cut", digits.sample(72).pixels, out=shared_out, **QUICK).iloc[0]
    assert (row.severity, row.doubts) == ("inconclusive", ["its order is unknown"])


@pytest.mark.slow
def test_a_strong_defense_passes_the_gate_against_the_default_attacks(command, monkeypatch):
    # The attacks begin with the short budgets that large images get.
    monkeypatch.setattr("arena.auditing.planning.entrants.LARGE_PIXELS", 0)
    assert main([*command, "-d", "laplace(scale=1000)", "--fail-on", "linkable"]) == 0


@pytest.mark.slow
def test_formats_and_seeds(command, capsys):
    def printed(form):
        more = ["output", "-a", "linkage", "-d", "laplace(scale=0.5)", "--seeds", "3"]
        assert main([*command, *more, "--format", form]) == 0
        return capsys.readouterr().out

    text = printed("json")
    assert text == Path("arena-out/audit.json").read_text()
    rows = json.loads(text)
    order = [
        (cut, defense) for cut in ("0", "output") for defense in ("none", "laplace(scale=0.5)")
    ]
    assert [(row["cut"], row["defense"]) for row in rows] == order
    assert rows[1]["seeds"] == 3 and rows[1]["agreement_ci"] > 0
    assert [row["shape"] for row in csv.DictReader(io.StringIO(printed("csv")))] == ["256"] * 4
    assert "| Severity |" in printed("markdown") and r"$\pm$" in printed("latex")
    assert printed("html") == Path("arena-out/audit.html").read_text()


def test_a_tournament_refuses_an_audits_attacks_and_keeps_its_board(arena, digits, capsys):
    for name in ("linkage", "attribute"):
        with pytest.raises(InputError, match=f"No tournament plays {name}; use arena audit"):
            arena.prepare([], [name])
    arena.play([], ["linear"])
    board = ["board", "--out", "out", "--format", "json"]
    capsys.readouterr()
    assert main(board) == 0
    before = capsys.readouterr().out
    audit(Net(), "conv", digits.sample(16).pixels, attacks=["linkage"], out="out")
    assert main(board) == 0
    assert capsys.readouterr().out == before


def test_a_users_plugin_may_have_the_name_and_is_checked(digits):
    @register("linkage")
    @dataclass
    class Hers(Attack):
        def run(self, view: LinkageView, ctx):
            return torch.zeros(3)

    with pytest.raises(AssertionError, match="expected a tensor of shape"):
        check(Hers)
    assert audit(Net(), "conv", digits.sample(72).pixels, **QUICK).linkage_found[0]


@pytest.mark.slow
def test_an_audit_imports_neither_ray_nor_mlflow(command):
    program = f"import sys; from arena.cli.main import main; assert main({command}) == 0\n"
    program += "assert not {'ray', 'mlflow'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
