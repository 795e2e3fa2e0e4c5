"""What the command line accepts, refuses and imports."""

import shlex
import subprocess
import sys

import pytest

from arena.cli import options
from arena.cli.main import COMMANDS, application, main
from arena.store import output

AUDIT = "audit --model m:f --images x"
SPECS = ["[1, 2]", "laplace(scale=[0.5, 1])", '{"a": 1}', "own(mode='a,b')", "none"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run " + " ".join(f"-d {shlex.quote(spec)}" for spec in SPECS), {"defense": SPECS}),
        ("run --set k=[1,2] --set=a=b smoke", {"set": ["k=[1,2]", "a=b"], "protocol": "smoke"}),
        ("run -dtopk --defense=b -a c", {"defense": ["topk", "b"], "attack": ["c"]}),
        ("run --seeds 1 --seeds 2 --data none", {"seeds": 2, "data": "none"}),
        ("board --columns a,b c --columns d", {"columns": ["a,b", "c", "d"]}),
        (f"{AUDIT} --cut 0 b --cut c", {"model": "m:f", "images": "x", "cut": ["0", "b", "c"]}),
        ("ui --no-browser --port 0", {"no_browser": True, "port": 0}),
        ("reference play b -a x --track t", {"board": "b", "attack": "x", "track": ["t"]}),
    ],
)
def test_values_arrive_as_typed(line, expected):
    _, bound, _ = application().parse_args(shlex.split(line), exit_on_error=False)
    assert bound.arguments == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "arena --help"),
        ("reference", "arena reference --help"),
        ("rum", "rum"),
        ("run --dry", "--dry"),
        ("run --no-tune", "--no-tune"),
        ("run --empty-set", "--empty-set"),
        ("run --seeds 1.5", "1.5"),
        ("run smoke extra", "extra"),
        ("run -d", "-d"),
        ("board --columns", "--columns"),
        ("board --all --board b", "--all"),
        ("reference show --format html", "html"),
        ("reference play b --no-publish", "--no-publish"),
        (AUDIT, "--cut"),
        (f"{AUDIT} --cut a --agreement-of labels", "labels"),
    ],
)
def test_bad_usage_gets_one_line_that_names_it(line, cause, capsys):
    assert main(line.split()) == 2
    shown = capsys.readouterr()
    (message,) = shown.err.splitlines()
    assert message.startswith("arena: ") and cause in message
    assert not shown.out


def test_commands_and_programs_share_their_output_folder():
    assert options.DEFAULT_OUT == output.DEFAULT_OUT


def test_help_imports_nothing_slow():
    actions = [["reference", action] for action in ("show", "site", "play", "verify")]
    commands = [[], *([name] for name in COMMANDS.split()), *actions]
    program = f"""
import sys
from arena.cli.main import main
assert not any([main(["--version"]), *(main([*words, "--help"]) for words in {commands})])
slow = "torch ray mlflow pandas matplotlib numpy pyarrow".split()
sys.exit(", ".join(name for name in slow if name in sys.modules) or 0)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ended.stdout.count("Usage: arena") == len(commands)
