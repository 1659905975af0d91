"""Each audit reports its fault with the right tensors and line, and is silent on the fixed script and on sound runs."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import gradtool
from gradtool.recorder.audits import AUDITS
from tests.recorder.loops import lines_in
from tests.recorder.wirings import FAULTS, SOUND, STEPS
from tests.support import ROOT

LOST = ("weights", "moments", "rate", "data")


def record(folder, *cases):
    command = [sys.executable, "-W", "ignore", "-m", "tests.recorder.wirings", folder, *cases]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wirings")
    resumes = [f"resumed-{lost}" for lost in (*LOST, "nothing")]
    record(folder, *(f"{name}-{twin}" for name in FAULTS for twin in ("bug", "mended")), *SOUND, *resumes * 2)
    return folder


def printed(folder):
    return (folder / "stderr.txt").read_text()


def diagnosis_of(folder):
    return gradtool.diagnose(*(folder / "grads").glob("gradtool-journal.jsonl"))


def test_each_audit_has_a_case():
    assert {cause for cause, _ in FAULTS.values()} | {"state_lost", "replicas_differ"} == {
        audit.cause for audit in AUDITS
    }


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_once_with_its_tensors_and_line(runs, name):
    if torch.__version__ < "2.5" and re.search("broadcast|labels|detached_and_compiled", name):
        pytest.skip("its autograd nodes do not show that")
    (cause, tensors), folder = FAULTS[name], runs / f"{name}-bug"
    verdict = diagnosis_of(folder).verdict
    assert (verdict.kind, verdict.figures.get("cause")) == ("miswired", cause), printed(folder)
    assert verdict.figures["tensors"] == tensors
    assert verdict.figures["code"].endswith("# named"), verdict.figures
    assert [line["fault"] for line in lines_in(folder / "grads", "fault")] == [cause]
    assert re.fullmatch(rf"gradtool: step {verdict.step}: .*\n(  .*\n){{2}}  Try: .*\n", printed(folder))


@pytest.mark.parametrize("case", [*(f"{name}-mended" for name in FAULTS), *SOUND, "resumed-nothing"])
def test_a_sound_run_gets_no_report(runs, case):
    assert printed(runs / case) == ""
    assert lines_in(runs / case / "grads", "fault") == []
    assert diagnosis_of(runs / case).verdict.kind in ("healthy", "inconclusive")


@pytest.mark.parametrize("lost", LOST)
def test_a_resume_that_loses_a_part(runs, lost):
    verdict = diagnosis_of(runs / f"resumed-{lost}").verdict
    assert (verdict.kind, verdict.step, verdict.figures["cause"]) == ("miswired", STEPS, "state_lost")
    assert re.match(rf"the resume did not restore the [\w' ]*{lost}", verdict.evidence)


@pytest.mark.filterwarnings("ignore:.*as after a resume")
def test_with_no_journal_loaded_weights_beside_empty_moments_are_only_a_finding(runs, tmp_path):
    (folder := tmp_path / "resumed-moments").mkdir()
    shutil.copy(runs / "resumed-nothing" / "saved.pt", folder)
    record(tmp_path, "resumed-moments")
    diagnosis = diagnosis_of(folder)
    assert diagnosis.verdict.kind != "miswired" and printed(folder) == ""
    (finding,) = (one for one in diagnosis.findings if one.kind == "state_lost")
    assert "load_state_dict" in finding.figures["code"]


@pytest.mark.filterwarnings("ignore:.*as after a resume")
def test_a_fixed_attempt_clears_the_previous_attempt_s_fault(runs, tmp_path):
    shutil.copytree(runs / "detached-bug", tmp_path / "detached-mended")
    record(tmp_path, "detached-mended")
    assert diagnosis_of(tmp_path / "detached-mended").verdict.kind == "healthy"
