"""The recorder's and the tracer's tests again, on a device that has an autograd thread of its own, as a GPU has."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.recorder.devices import built_stand_in
from tests.support import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++") or torch.__version__ < "2.13",
    reason="it is built with a C++ compiler, against the headers of torch 2.13",
)
THREADS = """
import threading, torch, tests.recorder.devices
x = torch.ones(2, requires_grad=True)
x.register_hook(lambda _: print(threading.current_thread() is threading.main_thread()))
x.sum().backward()
x + torch.ones(2, device="cpu")
"""


def on_the_stand_in(*arguments):
    built_stand_in()
    environment = os.environ | {"GRADTOOL_TEST_DEVICE": "standin", "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT, env=environment
    )


def test_it_has_its_own_thread_and_refuses_the_host_s_tensors():
    done = on_the_stand_in("-c", THREADS)
    assert done.stdout == "False\n" and "standin:0 and cpu" in done.stderr


def test_the_recorder_and_the_tracer(tmp_path):
    names = ("causes", "doubts", "harm", "loops", "origins", "policies", "survived")
    files = (f"tests/recorder/test_{name}.py" for name in names)
    done = on_the_stand_in("-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path, *files)
    assert done.returncode == 0, done.stdout[-8000:]
