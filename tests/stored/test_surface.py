"""What has been released is only ever added to."""

import json
import pickle

import pytest

import gradtool
from tests.stored import surface

RELEASED = json.loads(surface.RELEASED.read_text())
THRESHOLDS = """window min_history spike_factor noise_sigmas lasting_steps runaway_factor creep_factor loss_factor
lr_factor lost_share zeros_rise overflow_margin row_factor row_tensor_factor row_checks rank_factor
vanishing_magnitude vanishing_ratio stalled_steps"""


def test_flags():
    today = surface.flags()
    for command, flags in RELEASED["flags"].items():
        for flag, then in flags.items():
            now = today[command][flag]
            assert now["takes_value"] == then["takes_value"], (command, flag)
            assert now["repeats"] >= then["repeats"], (command, flag)
            assert set(now["choices"]) >= set(then["choices"]), (command, flag)


def test_signatures():
    today = surface.signatures()
    for name, then in RELEASED["signatures"].items():
        today |= {} if name in today else surface.inherited(name)
        if then is not None:
            positional = [one for one in then if one["kind"] == "POSITIONAL_OR_KEYWORD"]
            assert today[name][: len(positional)] == positional, name
            assert all(one in today[name] for one in then), name
            added = [one for one in today[name] if one not in then]
            assert all(one["default"] is not None or one["kind"].startswith("VAR") for one in added), name


@pytest.mark.parametrize("call", RELEASED["outputs"])
def test_exit_codes_keys_and_columns(call):
    then, now = RELEASED["outputs"][call], surface.outputs(call)
    assert now["exit_code"] == then["exit_code"]
    if "json" in then:
        assert set(now["json"]) >= set(then["json"])
        assert set(now["jsonl"]) >= set(then["jsonl"])
        assert now["csv"][: len(then["csv"])] == then["csv"]


def test_every_threshold_can_still_be_set(cli):
    settings = [word for name in THRESHOLDS.split() for word in ("--set", f"{name}=7")]
    assert cli("diagnose", surface.SAMPLES / "healthy_f32.safetensors", *settings).code == 0


def test_pickles_still_find_their_classes():
    for module, names in {
        "strategies": "AGC Adaptive AutoClip ClipperStats ClippingResult GlobalNorm PerTensorNorm ValueClip ZClip",
        "training.clipping": "GradientClipping TensorGradientClipper",
    }.items():
        for name in names.split():
            assert pickle.loads(f"cgradtool.{module}\n{name}\n.".encode()) is getattr(gradtool, name)
