from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arena import Defense, InputError
from arena.cli.main import main
from arena.defenses.laplace import Laplace
from arena.defenses.topk import TopK
from arena.engine.protocol.loading import load_protocol
from arena.engine.protocol.values import parse_override
from arena.plugins.entrants import resolve


def labels(*specs):
    return [entrant.label for entrant in resolve(Defense, specs, {})]


def test_sweeps_multiply_across_a_sum():
    assert labels(" laplace(scale=[1, 2.5]) + topk( keep=[0.1, 0.2], ) ") == [
        f"laplace(scale={scale})+topk(keep={keep})" for scale in (1.0, 2.5) for keep in (0.1, 0.2)
    ]


def test_one_entrant_however_it_is_spelt():
    assert labels("laplace", "laplace()", "laplace(scale=1e+0)", Laplace()) == ["laplace"]
    assert len(labels("laplace+topk", Laplace() + TopK(), "topk+laplace")) == 2


@given(st.floats(0, 1e9), st.booleans(), st.sampled_from(["aware", "freeze"]))
def test_a_label_is_a_spec_for_the_same_entrant(scale, in_training, mode):
    spec = f"laplace(scale={scale}, in_training={in_training})+ressfl(mode='{mode}', hinge=none)"
    (first,) = resolve(Defense, [spec], {})
    assert resolve(Defense, [first.label], {})[0].version == first.version


@given(st.text("laplace()=[],+-.1 '\\\x00*", max_size=25), st.sampled_from(["", "laplace(scale="]))
def test_any_text_is_a_spec_or_a_message(text, start):
    try:
        assert all(label.startswith("laplace") for label in labels(start + text))
    except InputError as error:
        assert str(error)


def test_specs_are_never_evaluated():
    with pytest.raises(InputError, match="values are numbers"):
        labels("laplace(scale=open('pwned', 'w'))")
    assert not Path("pwned").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["quickstrat"], ["Did you mean 'quickstart'", "smoke"]),
        (["-d", "laplase"], ["Did you mean 'laplace'", "nopeek"]),
        (["-a", "l9"], ["l0, l1, l2, l3"]),
        (["-a", "l0+l1"], ["Only defenses add up"]),
        (["-d", "laplace(scael=1)"], ["Did you mean 'scale'", "in_training"]),
        (["-d", "laplace(scale=-1)"], ["at least 0"]),
        (["-d", "laplace(scale=1e999)"], ["finite"]),
        (["-d", "laplace(scale=big)"], ["number"]),
        (["-d", "laplace(scale=[])"], ["empty"]),
        (["-d", "laplace(scale=1, scale=2)"], ["once"]),
        (["-d", "laplace(0.5)"], ["key=value"]),
        (["-d", "dropout(p=1.5)"], ["below 1"]),
        (["-d", "ressfl(mode=frozen)"], ["'aware', 'simple' or 'freeze'"]),
        (["-d", "ressfl", "--set", "data.source=0"], ["source data"]),
        (["--set", "training.epoch=3"], ["Did you mean 'training.epochs'", "training.lr"]),
        (["--set", "training.epochs=0"], ["training.epochs = 0", "greater than or equal to 1"]),
        (["--set", "training.lr=nan"], ["finite"]),
        (["--set", "training.augment=['blur']"], ["'crop', 'flip' or 'rotate'"]),
        (["--set", "training.clients=4000"], ["too few for 4000 clients"]),
        (["--set", "data.auxiliary=9000"], ["too few to set aside"]),
        (["--set", "model.cut=9"], ["cut of shallow", "1, 2, 3"]),
        (["--set", "model.name=vgg"], ["vgg11"]),
        (["--set", "model.widht=2"], ["Did you mean 'width'"]),
        (["--set", "defaults.l0.step=2"], ["Did you mean 'steps'"]),
        (["--set", "activations.epochs=[99]"], ["Epoch 99"]),
        (["--set", "resources.train.gpu=1.5"], ["whole GPUs"]),
        (["--set", "epochs"], ["KEY=VALUE"]),
        (["--data", "cifar11"], ["cifar10"]),
        (["--seeds", "0"], ["seeds = 0"]),
        (["--seeds", "1000000"], ["the limit is 20,000"]),
        (["--plugin", "absent.py"], ["no plugin file"]),
        (["--serial", "--address", "auto"], ["leave the address out"]),
    ],
)
def test_bad_input_is_refused_with_the_choices(arguments, words, capsys):
    assert main(["run", *arguments]) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words), message
    assert not Path("arena-out/store").exists()


def test_a_windows_file_reads_like_a_clean_one_and_its_paths_follow_it(tmp_path):
    text = 'extends = "smoke"\nplugins = [\'code\\hers.py\']\n[data]\nname = "mes données"\n'
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    (folder / "p.toml").write_bytes(text.encode())
    clean = load_protocol(folder / "p.toml")
    (folder / "p.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_protocol("elsewhere/p.toml") == clean
    assert clean.data.name == str(folder / "mes données")
    assert clean.plugins == [str(folder / "code" / "hers.py")]
    assert (clean.name, clean.data.size) == ("p", 12)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seeds = 1".encode("utf-16"), "save it as UTF-8"),
        (b"seeds = \n", "line 1"),
        (b'extends = "p.toml"', "extends itself"),
        (b"data = 3", "data = 3"),
    ],
)
def test_unusable_files_say_why(content, message):
    Path("p.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_protocol("p.toml")


def test_overrides_are_toml_or_text():
    texts = ["a=3", "a = [1, 2]", "a=vgg11", "a=s3://b/c?x=y", "a=none"]
    assert [parse_override(t)[1] for t in texts] == [3, [1, 2], "vgg11", "s3://b/c?x=y", None]
