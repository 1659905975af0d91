"""What the recorder needs of torch's insides lies in one package, and it does without what a torch lacks."""

import ast
import subprocess
import sys

import pytest

from tests.recorder.loops import BAD_STEP, STEPS, lines_in
from tests.support import ROOT

PACKAGE = ROOT / "gradtool" / "recorder"
WITHOUT = """
import pkgutil, sys

def resolve_name(path, real=pkgutil.resolve_name):
    if path == sys.argv[2]:
        raise AttributeError(path)
    return real(path)

pkgutil.resolve_name = resolve_name
from tests.recorder.loops import *

with gradtool.Recorder(model := Net(log_of_zero), sys.argv[1]) as recorder:
    train(model, adam(model), record=recorder.record)
"""


def test_patches_and_private_names_are_only_in_hooks_and_in_their_library_s_stack():
    trees = {
        path: ast.parse(path.read_text())
        for path in PACKAGE.rglob("*.py")
        if path.parent.name not in ("hooks", "stacks")
    }
    nodes = [(path.name, node) for path, tree in trees.items() for node in ast.walk(tree)]
    attributes = [(file, node) for file, node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for _, node in attributes if ast.unparse(node.value) == "self"} | {"_replace", "_exit"}
    names = [(file, node.attr) for file, node in attributes if node.attr not in own]
    for file, node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            names += [(file, name) for name in (*node.module.split("."), *(one.name for one in node.names))]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            names.append((file, str(getattr(node.args[1], "value", ""))))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("Patch", "patched"):
            assert file == "silence.py"  # it patches only output, and only during a replay
    private = {pair for pair in names if pair[1].startswith("_") and not pair[1].endswith("__")}
    assert private == {("nests.py", "_fields")}  # of namedtuple


@pytest.mark.parametrize(
    ("name", "obstacle"),
    [
        ("torch._C:_len_torch_function_stack", "old_torch"),
        ("torch._dynamo.eval_frame:skip_code", "old_torch"),
        ("torch.utils._python_dispatch:TorchDispatchMode", "old_torch"),
        ("torch.utils.data.dataloader:_BaseDataLoaderIter", None),
    ],
)
def test_a_torch_that_lacks_a_name_gets_one_warning_and_its_journal(tmp_path, name, obstacle):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT, tmp_path, name], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0 and done.stderr.count("gradtool.Recorder: ") == 1, done.stderr
    assert f"this torch lacks {name.replace(':', '.')}" in done.stderr
    (incident,) = lines_in(tmp_path, "incident")
    assert (incident["step"], incident["origin"]["obstacle"]) == (BAD_STEP, obstacle)
    assert len(lines_in(tmp_path, "figures")) == STEPS
