"""The quick parser of command lines, against typer."""

import functools
import random

import pytest
import typer

from gradtool.cli.main import COMMANDS, _command, build_app
from gradtool.cli.usual_arguments import parse_usual

VALUES = [
    "1",
    "3",
    "0",
    "0.5",
    "300",
    "-1",
    "-inf",
    "inf",
    "nan",
    "1_0",
    " 2",
    "٣",
    "",
    "-",
    "--",
    "a=b",
    "x",
    "JSON",
]
VALUES += ["json", "csv", "torch", "block", "name", "name_", "local", "weights"]


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "run"])
def test_what_it_accepts_typer_parses_alike(name):
    command, app = _command(name, []), typer.Typer(add_completion=False)
    app.command()(functools.wraps(command)(lambda **values: values))
    by_typer = typer.main.get_command(app)
    declared = typer.main.get_command(build_app([name])).commands[name].params
    flags = [flag for one in declared for flag in (*one.opts, *one.secondary_opts) if flag.startswith("-")]
    chance, accepted = random.Random(name), set()
    for _ in range(1500):
        parts = [[chance.choice(["a", "b", "-"])] for _ in range(chance.randint(0, 3))]
        parts += [
            [chance.choice(flags), *chance.sample(VALUES, chance.randint(0, 1))]
            for _ in range(chance.randint(0, 3))
        ]
        chance.shuffle(parts)
        words = [word for part in parts for word in part]
        if (values := parse_usual(command, words)) is not None:
            expected = by_typer(words, standalone_mode=False)
            assert values == expected, words
            assert {
                key: isinstance(value, type(expected[key])) for key, value in values.items()
            } == dict.fromkeys(values, True)
            accepted.update(words)
    assert len(accepted & set(flags)) > len(flags) / 2
