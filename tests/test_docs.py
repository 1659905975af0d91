"""Runs the manual's examples, and checks its links and that it covers the public API."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gradtool
from tests.support import ROOT, SAMPLES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def examples(page):
    """Lists (command, expected output) for `console` blocks, and (command, None) for `sh` lines on samples."""
    found = []
    for language, block in re.findall(
        r"^```(sh|console)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    ):
        if language == "console":
            found += [part.split("\n", 1) for part in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]]
        else:
            found += [
                (line, None)
                for line in block.splitlines()
                if re.search("gradtool .*sample_checkpoints", line)
            ]
    return found


def agrees(shown, printed):
    """Compares outputs, ignoring spacing. In `shown`, `...` matches any text."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("..."))
    return bool(re.fullmatch(".*?".join(parts), " ".join(printed.split())))


def test_what_counts_as_the_same_output():
    assert agrees("a  b\n...\nnorm 1.5...", "a b\nc\nd\nnorm 1.53\n")
    assert not any(
        agrees(shown, "a notice\nnorm 1.53\n") for shown in ("norm 1.53", "...1.5", "...1.6...", "")
    )


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_commands(page, tmp_path):
    (tmp_path / SAMPLES.name).symlink_to(SAMPLES)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for line, shown in examples(page):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line],
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        stated = re.search(r"# exits (\d+)$", line)
        # Exit code 1 needs no comment if the output shows the finding.
        usual = [0, 1] if shown else [0]
        assert done.returncode in ([int(stated[1])] if stated else usual), f"$ {line}\n{done.stdout}"
        assert shown is None or agrees(shown, done.stdout), f"$ {line}\n{done.stdout}"


def run_python_of(name):
    code = blocks(ROOT / "docs" / name, "python")
    assert code
    exec("\n".join(["import torch; torch.manual_seed(0)", *code]), {})


def test_the_examples_of_the_python_api(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python_of("python.md")
    assert len(cli.json("timeline", "run")["steps"]) == 30


def test_the_example_of_explain(capsys):
    run_python_of("nans.md")
    assert "in the backward pass" in capsys.readouterr().out


def test_every_exported_name_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in gradtool.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (path or page.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
