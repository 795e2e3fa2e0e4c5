import ast
import importlib
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import arena as public
from arena import Attack, Dataset, Defense, InputError, Model, Score, check, register
from arena.auditing.planning.entrants import attackers, defenders
from arena.cli.main import main
from arena.cli.plugin_page import reference_page
from arena.defenses.laplace import Laplace
from arena.engine.planning.resolution import Choices, resolve_variants
from arena.engine.protocol.studies import read_variants
from arena.plugins import registry
from arena.plugins.identity import code_version, identify
from arena.plugins.importing import load_file
from arena.plugins.registry import KINDS, built_in, lookup
from support import HOSTILE_NAMES, ROOT, rows, write_plugin

HER_STAGES = ["release hers", "linear against hers", "score linear against hers"]
BUILT_IN = [plugin for kind in (Defense, Attack, Model) for plugin in built_in(kind).values()]
CHECKED = [plugin for plugin in BUILT_IN if plugin is not public.TrainedModel]


@pytest.mark.slow
@pytest.mark.parametrize("plugin", CHECKED, ids=lambda plugin: plugin.__name__)
def test_every_built_in_passes_the_checks(plugin):
    assert check(plugin(width=0.1) if issubclass(plugin, Model) else plugin) is None


def test_built_ins_use_only_what_outsiders_may():
    for path in [*ROOT.glob("attacks/*.py"), *ROOT.glob("defenses/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("arena"):
                assert re.fullmatch(r"arena(\.toolkit|\.(attacks|defenses)\.\w+)?", node.module)
                # From each other they take whole methods, never helpers.
                helpers = {a.name for a in node.names if a.name.islower()} - {"base_attack"}
                assert node.module in ("arena", "arena.toolkit") or not helpers, path


def test_the_reference_page_is_current_and_complete():
    page = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert page == reference_page(), "run make reference"
    contestants = sum(not issubclass(plugin, Model) for plugin in BUILT_IN)
    assert page.count("- Source: ") == page.count("- Cost: ") == contestants
    assert page.count("- Against: ") + page.count("- Attacker: ") == contestants


def test_all_that_is_exported_exists():
    assert all(getattr(public, name) for name in public.__all__)


@pytest.mark.parametrize("kind", ["defense", "attack", "watcher", "forger", "score"])
def test_a_new_file_passes_its_check_and_is_never_overwritten(kind, capsys):
    assert main(["new", kind, "my-idea"]) == 0
    assert main(["check", "my_idea.py"]) == 0
    assert capsys.readouterr().out.endswith("my-idea: ok\n")
    Path("my_idea.py").write_text("precious")
    assert [main(["new", kind, name]) for name in ("my-idea", "../x", "random")] == [2, 2, 2]
    assert Path("my_idea.py").read_text() == "precious"


@pytest.mark.parametrize(
    ("body", "fields", "message"),
    [
        ("return z[:, :1]", "", r"hers.py:10: release\(\) returned shape"),
        ("z + 1", "", r"hers.py:10: release\(\) returned NoneType"),
        ("return z / 0 * 0", "", r"hers.py:10: release\(\) returned NaN"),
        ("return z @ torch.ones(77, 1)", "", r"hers.py:11: RuntimeError"),
        ("return z - z.mean()", "", r"hers.py:10: .* depends on the others in its batch"),
        ("return z.round()", "in_training = True", r"hers.py:10: no gradient"),
        ("return z + int.from_bytes(os.urandom(4)) / 2**32", "", r"two different results"),
        (
            "return z",
            "def loss(self, step): return step.z.mean().item()",
            r"hers.py:9: .*no gradient",
        ),
    ],
)
def test_the_check_says_what_to_fix_and_where(body, fields, message):
    with pytest.raises(AssertionError, match=message):
        check(write_plugin("hers.py", body, fields=fields))


def test_the_check_notices_a_misspelt_hook_and_state_that_cannot_be_saved():
    @dataclass
    class Typo(Defense):
        def relase(self, z, x):
            return z

    @dataclass
    class Late(Defense):
        def loss(self, step):
            if not hasattr(self, "probe"):
                self.probe = nn.Linear(step.features.shape[1], 1)
            return self.probe(step.features).square().mean()

    with pytest.raises(AssertionError, match="Should relase be release"):
        check(Typo())
    with pytest.raises(AssertionError, match=r"probe cannot be restored: create it in setup"):
        check(Late())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ndef broken(:\n", r"hers.py:2: SyntaxError"),
        ("x = 1\n\nimport not_installed\n", r"hers.py:3: ModuleNotFoundError"),
        ("import sys\nsys.exit(1)\n", r"hers.py:2: SystemExit"),
        (
            "from arena import *\n@register('a')\nclass A(Defense): p: int = 1\n",
            r"hers.py:2: .*dataclass",
        ),
    ],
)
def test_a_file_that_cannot_be_imported_is_pointed_at(arena, text, message):
    Path("hers.py").write_text(text)
    with pytest.raises(InputError, match=message):
        arena.prepare(plugins=["hers.py"])


def test_two_of_her_plugins_cannot_share_a_name(arena):
    plugins = [write_plugin(file, "return z", name="twin") for file in ("one.py", "two.py")]
    with pytest.raises(InputError, match=r"two.py:6: .*'twin' is taken"):
        arena.prepare(plugins=plugins)


def taking(kind, name):
    """Register a plugin of the user's under this name."""
    return register(name)(dataclass(type(f"Her_{name}", (kind,), {"__module__": __name__})))


def test_presets_and_defaults_keep_the_built_ins_whose_names_she_takes(capsys):
    def played():
        smoke = resolve_variants(read_variants("smoke", {}), Choices(), None)
        plugins = [one.plugin for c in smoke for one in (c.defense, *c.attacks)]
        plugins += [one.plugin for one in (*attackers([]), *defenders([]))]
        for protocol in (smoke[0].resolved.protocol, read_variants("bare.toml", {})[0].protocol):
            models = [protocol.model, protocol.classes.evaluator, *protocol.classes.extra_models]
            plugins += [lookup(Model, model.name)() for model in models]
            plugins.append(lookup(Dataset, protocol.data.name)())
        return [identify(plugin) for plugin in plugins]

    Path("bare.toml").write_text("")
    before = played()
    hers = {(k, name): taking(k, name) for k in KINDS for name in built_in(k)}
    assert played() == before
    notices = capsys.readouterr().err
    assert all(f".{name}\n" in notices for _, name in hers)
    assert lookup(Defense, "laplace") is hers[Defense, "laplace"]
    assert lookup(Defense, "arena.laplace") is Laplace
    assert lookup(Score, "my.mse") is hers[Score, "mse"]


def test_her_none_plays_beside_the_control(arena):
    plugin = write_plugin("hers.py", "return z * 0", name="none")
    board = rows(arena.play(["none", "my.none"], ["linear"], [plugin]))
    assert set(board) == {"none", "my.none"}
    assert board["my.none"]["mse"] > 2 * board["none"]["mse"]


@dataclass
class Louder(Laplace):
    pass


@dataclass
class Holding(Defense):
    inner: Defense


def test_a_built_in_is_identified_by_its_name_version_and_state(monkeypatch):
    def identities():
        return [
            identify(one) for one in (Laplace(), Louder(), Holding(Laplace()), Holding(Louder()))
        ]

    before = identities()
    assert code_version(Laplace) == "version 1"
    assert before[0] != identify(Laplace(scale=7.0))
    moved = registry.declare(type("Renamed", (Laplace,), {"__module__": "arena.x"}), "laplace", 1)
    assert [identify(moved()), identify(Holding(moved()))] == before[::2]
    monkeypatch.setitem(registry._versions, Laplace, ("laplace", 2))
    assert code_version(Laplace) == "version 2"
    assert not set(identities()) & set(before)


def test_a_built_ins_groundwork_follows_its_version(monkeypatch):
    kedmi = lookup(Attack, "kedmi")
    (groundwork,) = kedmi().needs().values()
    before = identify(groundwork)
    monkeypatch.setitem(registry._versions, kedmi, ("kedmi", 99))
    assert identify(groundwork) != before


def test_her_plugin_keeps_the_hash_that_stores_hold_whatever_version_it_declares():
    Path("hers.py").write_text(
        "from dataclasses import dataclass\nfrom arena import Defense\n"
        "@dataclass\nclass Hers(Defense):\n    scale: float = 0.5\n"
    )
    hers = register("hers", version=7)(load_file(Path("hers.py")).Hers)
    assert (code_version(hers), identify(hers())) == (
        "ad5d943f18cafcd3677d1d78",
        "b53850b5efab9e2659d6aced",
    )


@pytest.mark.parametrize(
    "body", ["raise KeyError('oops')", "raise SystemExit", "return z * torch.nan"]
)
def test_a_failing_defense_fails_alone_and_is_tried_again(arena, body):
    arguments = ["hers", "laplace"], ["linear"], [write_plugin("hers.py", body)]
    board = rows(arena.play(*arguments))
    assert re.search(r"hers.py:1[01]: ", board["hers"]["reason"])
    assert [name for name, row in board.items() if row["rank"] is None] == ["hers"]
    assert arena.to_run(*arguments) == HER_STAGES


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda x: x[:1], "returned shape"),
        (lambda x: x * torch.nan, "returned NaN"),
        (lambda x: x * 255, r"images lie in \[0, 1\]"),
        (lambda x: x.numpy(), "returned ndarray"),
    ],
)
def test_a_bad_answer_never_counts_for_the_defense(arena, answer, message):
    @dataclass
    class Bad(Attack):
        def run(self, view, ctx):
            return answer(view.auxiliary[: len(view.activations)])

    row = rows(arena.play([], ["linear", Bad()]))["none"]
    assert row["rank"] is None
    assert re.search(rf"test_plugins.py:\d+: .*{message}", row["reason"])


def test_a_stage_past_its_time_limit_fails_alone(arena):
    plugin = write_plugin("hers.py", "time.sleep(600)")
    arena.play([], ["l0"])  # So that only her release has to race the clock.
    summary = arena.play(["hers"], plugins=[plugin], resources__score__time_limit=1)
    board = rows(summary)
    assert summary.run == 2
    assert "time limit of 1 s" in board["hers"]["reason"]
    assert board["none"]["rank"] == 1


@pytest.mark.parametrize(
    ("helper", "statement"),
    [
        ("defenses/helper_a.py", "import helper_a as h"),
        ("defenses/helper_b.py", "from . import helper_b as h"),
        ("defenses/helper_c.py", "from defenses import helper_c as h"),
        ("attacks.py", "import attacks as h"),
    ],
)
def test_editing_a_module_she_imports_redoes_her_rows_only(arena, helper, statement):
    Path("defenses").mkdir()
    Path(helper).write_text("SCALE = 0.1\n")
    Path("defenses/unrelated.py").write_text("")
    plugin = write_plugin(
        "defenses/hers.py", f"{statement}; return z + h.SCALE * torch.randn_like(z)"
    )
    arguments = ["hers", "laplace"], ["linear"], [plugin]
    before = rows(arena.play(*arguments))
    Path("defenses/unrelated.py").write_text("x = 1\n")
    assert arena.to_run(*arguments) == []
    Path(helper).write_text("SCALE = 9.0\n")
    assert arena.to_run(*arguments) == HER_STAGES
    after = rows(arena.play(["hers"], ["linear"], [plugin]))
    assert set(after) == {"none", "laplace", "hers"}
    assert after["hers"]["mse"] > before["hers"]["mse"]
    Path(helper).write_text("SCALE = 0.1\n")
    reverted = arena.play(*arguments)
    assert (reverted.run, rows(reverted)) == (0, before)


def test_a_sweep_keeps_a_rows_label_and_brings_no_old_version_back(arena):
    arena.play(["hers"], plugins=[write_plugin("hers.py", "return z * 0")])
    plugins = [write_plugin("hers.py", "return z * self.strength")]
    arena.play(["hers"], plugins=plugins)
    board = rows(arena.play(["hers(strength=[1, 2])"], plugins=plugins))
    assert set(board) == {"none", "hers", "hers(strength=2.0)"}
    assert board["hers"]["mse"] == board["none"]["mse"]
    board = rows(arena.play(["hers"], plugins=[write_plugin("hers.py", "return z * 0")]))
    assert board["hers(strength=2.0)"]["status"] == "stale"
    assert board["hers"]["mse"] > board["none"]["mse"]


def test_a_module_edited_but_not_reloaded_never_passes_for_the_new_text(arena, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_plugin("imported.py", "return z * 0")
    module = importlib.import_module("imported")
    write_plugin("imported.py", "return z * 1.0")
    stale = rows(arena.play([module.Hers()]))["hers"]
    fresh = rows(arena.play([importlib.reload(module).Hers()]))["hers"]
    assert fresh["mse"] < stale["mse"]


def test_a_notebook_class_is_redone_when_its_code_or_a_global_changes(arena):
    def cell(expression, scale):
        scope = {"__name__": "__main__", "dataclass": dataclass, "Defense": Defense, "SCALE": scale}
        exec(
            f"@dataclass\nclass Hers(Defense):\n def release(self, z, x): return {expression}",
            scope,
        )
        return [scope["Hers"]()]

    arena.play(cell("z * SCALE", 2))
    assert arena.to_run(cell("z * SCALE", 2)) == []
    assert arena.to_run(cell("z + SCALE", 2)) == arena.to_run(cell("z * SCALE", 3)) != []


@pytest.mark.parametrize("model", ["vgg11", nn.Linear(2, 2), Model()])
def test_what_is_no_model_plugin_is_refused(arena, model):
    with pytest.raises(InputError, match=r"arena\.Model|must be a dataclass"):
        arena.prepare(model=model)


def test_models_and_data_sets_register_the_same_way(arena):
    arrays = arena.data

    @register("mine")
    @dataclass
    class Mine(Dataset):
        def load(self, root):
            return arrays

    @register("mlp")
    @dataclass
    class Mlp(Model):
        hidden: int = 8

        def blocks(self, channels):
            return [nn.Sequential(nn.Flatten(), nn.LazyLinear(self.hidden)), nn.ReLU()]

    arena.data = None
    model = {"name": "mlp", "width": None, "hidden": 20, "cut": 1}
    summary = arena.play(
        ["topk"],
        ["l0", "linear", "optimize"],
        data__name="mine",
        **{f"model__{k}": v for k, v in model.items()},
    )
    assert summary.failed == 0
    assert not summary.played.info.pictures_may_leave


@pytest.mark.parametrize("name", [*HOSTILE_NAMES, "my-defense"])
def test_any_name_can_be_played(arena, name):
    plugin = write_plugin("hers.py", "return z", name=name)
    labels = {
        c.defense.label
        for c in arena.prepare([name, f"{name}(strength=2)+topk"], plugins=[plugin]).plan.groups
    }
    assert labels == {"none", name, f"{name}(strength=2.0)+topk"}
