"""docs/diagnosis.md, which docs/make_reference.py generates."""

import re
import runpy

import pytest

from gradtool.diagnosis import events
from gradtool.diagnosis.ranking import RANKING
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.recorder.audits import AUDITS
from tests.support import ROOT

PAGE = (ROOT / "docs" / "diagnosis.md").read_text()


def test_the_page_is_up_to_date():
    reference = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["reference"]
    assert reference() == PAGE, "run `python docs/make_reference.py`"


def test_each_kind_has_one_heading_and_each_doubt_an_entry():
    classes = [value for value in vars(events).values() if isinstance(value, type)]
    kinds = {kind for event in classes if isinstance(kind := getattr(event, "kind", None), str)}
    kinds |= {audit.cause for audit in AUDITS}
    assert sorted(re.findall(r"^### (.*)", PAGE, re.MULTILINE)) == sorted(kinds)
    # The ranking has a name of its own for one kind of stall.
    doubts = {name for names in RANKING for name in names} - kinds - {"never_learned"}
    assert set(re.findall(r"^- `(\w+)`: ", PAGE, re.MULTILINE)) == doubts


def test_each_threshold_is_listed_with_its_default():
    listed = {name: float(value) for name, value in re.findall(r"^- `(\w+)=(.*?)`: \w", PAGE, re.MULTILINE)}
    assert listed == pytest.approx(vars(Thresholds()), rel=1e-5)
