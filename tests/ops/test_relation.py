"""The verdict of diff, its tolerance by norm and its rows, on made-up gradients whose truth is known."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import INF, NAN, array, close, l2, wide, write

LAYERS = {"attn.k_proj.weight": (16, 16), "attn.k_proj.bias": (16,), "mlp.up.weight": (32, 16)}
SHAPES = {
    "embed.weight": (32, 16),
    **{f"h.{block}.{layer}": shape for block in range(4) for layer, shape in LAYERS.items()},
    "ln_f.weight": (16,),
    "lm_head.weight": (32, 16),
}


def gradients(noise=0.0, seed=0, dtype="F32", through=None, factor=lambda name: 1):
    """A key's bias is noise alone. `through` is a dtype that matrices are rounded to first, as by autocast."""
    true, chance = np.random.default_rng(0), np.random.default_rng(seed + 1)
    found = {}
    for name, shape in SHAPES.items():
        values = true.normal(size=shape) * (not name.endswith("k_proj.bias"))
        values = (values + noise * chance.normal(size=shape) / (4 if "bias" in name else 1)) * factor(name)
        found[name] = array(array(values, through) if through and len(shape) > 1 else values, dtype)
    return found


def from_block(block, factor):
    names = list(SHAPES)
    return lambda name: factor if names.index(name) <= names.index(f"h.{block}.mlp.up.weight") else 1


@pytest.fixture
def diff(cli, tmp_path):
    def run(a, b, *flags, names="ab", form="json"):
        paths = [write(tmp_path / name, tensors) for name, tensors in zip(names, (a, b), strict=True)]
        done = cli("diff", *paths, *flags, "--format", form)
        assert done.code in (0, 1), done.err
        return {**json.loads(done.out), "code": done.code} if form == "json" else done.out

    return run


def said(document, *keys):
    return tuple(document["relation"][key] for key in ("kind", *keys))


def test_a_verdict_leaves_the_exit_code_alone(diff):
    same, noisy = diff(gradients(), gradients()), diff(gradients(1e-6), gradients(1e-6, seed=1))
    assert (said(same, "factor", "precision", "parts_at"), same["code"]) == (("identical", 1, None, None), 0)
    assert (said(noisy, "precision", "conclusive"), noisy["code"]) == (("rounding", "f32", True), 1)
    assert noisy["tensors"][0]["relative_diff"] > 1  # a key's bias


@pytest.mark.parametrize("dtype", ["F16", "BF16", "F8_E4M3", "F8_E5M2"])
def test_storing_is_rounding_in_that_dtype(diff, dtype):
    assert said(diff(gradients(), gradients(dtype=dtype)), "precision") == ("rounding", dtype.lower())


def test_values_that_f16_can_barely_hold(diff):
    a, b = (gradients(dtype=dtype, factor=lambda _: 2e-7) for dtype in ("F32", "F16"))
    assert said(diff(a, b), "precision") == ("rounding", "f16")
    a, flushed = (gradients(dtype=dtype, factor=lambda _: 1e-9) for dtype in ("F32", "F16"))
    assert said(diff(a, flushed), "doubt") == ("rounding", "underflow")


@pytest.mark.parametrize(
    ("name", "times", "size"),
    [("h.2.attn.k_proj.weight", 0, 1), ("h.2.attn.k_proj.weight", 2, 0.5), ("ln_f.weight", 0, 1)],
)
def test_a_small_gradient_that_is_lost_or_doubled_is_no_noise(diff, name, times, size):
    def small(times):
        return lambda other: 1e-3 * times if other == name else 1

    a, b = (gradients(1e-3, seed, through="BF16", factor=small(n)) for seed, n in enumerate([1, times]))
    for tensors in (a, b):
        tensors |= dict.fromkeys(["ln_f.bias", "h.2.ln.weight", "h.2.ln.bias"], array(np.ones(16), "F32"))
    document = diff(a, b, "--norm-rtol", 0.05)
    assert said(document, "parts_at") == ("different", name.removesuffix(".weight"))
    assert (document["relation"]["size"], document["code"]) == (pytest.approx(size, rel=0.01), 1)


def test_noise_of_f32_against_an_exact_zero_is_rounding(diff):
    document = diff(gradients(), gradients(1e-6), "--norm-rtol", 1e-3)
    assert (said(document, "conclusive"), document["code"]) == (("rounding", True), 0)


@pytest.mark.parametrize("factor", [3, 1 / 3, 1.001, -7])
def test_a_factor_in_float64(diff, factor):
    a, b = gradients(dtype="F64"), gradients(1e-16, dtype="F64", factor=lambda _: factor)
    assert said(diff(a, b), "factor", "precision") == ("scaled", pytest.approx(factor), "f64")


def test_what_only_tipping_explains_is_in_doubt(diff):
    true, chance = np.random.default_rng(0), np.random.default_rng(1)
    a = {f"net.{at}.weight": true.normal(size=(8, 8, 3, 3)) for at in range(8)}

    def with_error(error):
        return {
            name: array(values + chance.normal(size=values.shape) * (error if ".2." in name else 1e-7), "F32")
            for name, values in a.items()
        }

    assert said(diff(with_error(0), with_error(1e-7)), "doubt") == ("rounding", None)
    assert said(diff(with_error(0), with_error(5e-3)), "doubt") == ("rounding", "tipping")


def test_float64_is_held_to_its_own_rounding(diff):
    a = gradients(dtype="F64")
    assert said(diff(a, gradients(1e-15, dtype="F64")), "precision") == ("rounding", "f64")
    assert said(diff(a, gradients(1e-7, dtype="F64"))) == ("different",)
    assert said(diff(a, gradients(1e-7, dtype="F64", through="F32")), "precision") == ("rounding", "f32")


def test_noise_of_16_bits_needs_a_sign_of_them(diff):
    a, unmarked = gradients(), gradients(0.01)
    assert said(diff(a, gradients(0.01, through="BF16")), "precision", "conclusive") == (
        "rounding",
        "bf16",
        True,
    )
    assert said(diff(a, gradients(0.01, through="F16", dtype="F16")), "precision") == ("rounding", "f16")
    assert said(diff(a, unmarked), "from_loss", "doubt") == ("different", True, "hidden_precision")
    assert "pass --precision" in diff(a, unmarked, form="table")
    assert said(diff(a, unmarked, "--precision", "bf16"), "conclusive") == ("rounding", True)
    assert said(diff(a, unmarked, "--precision", "fp32"), "conclusive") == ("different", True)
    assert said(diff(a, gradients(1e-3), "--precision", "tf32"), "precision") == ("rounding", "tf32")


def test_much_noise_is_no_clean_bill(diff):
    assert said(diff(gradients(), gradients(0.07, through="BF16")), "doubt") == ("rounding", "noisy")
    assert said(diff(gradients(), gradients(0.5, through="BF16")), "from_loss") == ("different", True)


def test_weights_round_only_when_stored(diff):
    a, b = (gradients(noise, dtype="BF16") for noise in (0, 0.02))
    assert said(diff(a, b)) == ("rounding",)
    names = ["x/adapter_model.safetensors", "y/adapter_model.safetensors"]
    assert said(diff(a, b, names=names)) == ("different",)
    assert said(diff(gradients(), a, names=names)) == ("rounding",)


@pytest.mark.parametrize(
    ("factor", "text"), [(4, "4"), (-1, "-1"), (1 / 3, "0.333333 (1/3)"), (65536, "65536"), (1.001, "1.001")]
)
def test_a_factor(diff, factor, text):
    a, b = gradients(1e-6), gradients(1e-6, seed=1, factor=lambda _: factor)
    assert said(diff(a, b), "factor") == ("scaled", pytest.approx(factor, rel=1e-5))
    assert said(diff(b, a), "factor") == ("scaled", pytest.approx(1 / factor, rel=1e-5))
    assert f"scaled by {text}, to within f32 rounding" in diff(a, b, form="table")


@pytest.mark.parametrize(("noise", "through"), [(1e-6, None), (0.01, "BF16")])
@pytest.mark.parametrize("block", range(4))
def test_where_the_backward_pass_parts(diff, block, noise, through):
    a, b = gradients(), gradients(noise, through=through, factor=from_block(block, 0.9))
    expected = ("different", f"h.{block}.mlp.up", False, None, True)
    for pair in ((a, b), (b, a)):
        assert said(diff(*pair), "parts_at", "from_loss", "factor", "conclusive") == expected


def test_a_factor_and_a_bug(diff):
    document = diff(gradients(), gradients(factor=lambda name: 8 * from_block(1, 0.5)(name)))
    assert said(document, "parts_at", "factor") == ("different", "h.1.mlp.up", pytest.approx(8))


def test_a_tied_head_is_not_where_they_part(diff):
    a, b = gradients(), gradients(factor=from_block(1, 0.9))
    for side in (a, b):
        side["lm_head.weight"] = side["embed.weight"]
    assert said(diff(a, b), "parts_at") == ("different", "h.1.mlp.up")
    assert said(diff(a, b, "--exclude", "embed*"), "parts_at") == ("different", "h.1.mlp.up")


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (None, "one dump lacks a tensor"),
        (array(np.full((32, 16), NAN)), "NaN or Inf differs in 512 places"),
        (array(np.zeros((16, 32))), "shapes or kinds of dtype differ"),
        (array(np.zeros((32, 16))), "by 1 of its norm"),
    ],
)
def test_one_layer_that_is_missing_or_spoiled(diff, values, words):
    b = gradients(1e-7) | {"h.2.mlp.up.weight": values}
    b = {name: values for name, values in b.items() if values is not None}
    for pair in ((gradients(), b), (b, gradients())):
        document = diff(*pair, "--norm-rtol", 0.5)
        assert (said(document, "parts_at"), document["code"]) == (("different", "h.2.mlp.up"), 1)
        assert (
            "only in h.2.mlp.up" in document["relation"]["message"]
            and words in document["relation"]["message"]
        )


def test_integers_have_no_rounding(diff):
    a, b = ({"count": array([10**9 + extra], "I64")} for extra in (0, 1))
    document = diff(a, b, "--integers", "--norm-rtol", 1)
    assert (said(document, "parts_at"), document["code"]) == (("different", "count"), 1)


def test_the_tolerance_by_norm(cli, diff):
    a, b = gradients(1e-2), gradients(1e-2, seed=1)
    # The keys' biases differ by more than their norms, and are measured by their neighbours.
    errors = {name: l2(wide(a[name]) - wide(b[name])) / max(l2(a[name]), l2(b[name])) for name in a}
    worst = max(error for name, error in errors.items() if "bias" not in name)
    assert close(diff(a, b, "--exclude", "*bias")["least_norm_rtol"], worst)
    least = diff(a, b)["least_norm_rtol"]
    assert worst <= least < 0.03 < 1 < max(errors.values())
    assert [diff(a, b, "--norm-rtol", limit)["code"] for limit in (least, least * 0.99)] == [0, 1]
    assert diff(a, b, "--norm-rtol", 0, "--atol", 1)["code"] == 0
    hint = diff(a, b, "--norm-rtol", 1e-3, form="table").split("--norm-rtol ")[1].split()[0]
    assert "the same within tolerance" in diff(a, b, "--norm-rtol", hint, form="table")

    b["ln_f.weight"] *= np.float32(1.2)  # too small a part of the whole for the total to show
    document = diff(a, b, "--norm-rtol", 0.03)
    assert document["code"] == 1 and document["total"]["relative_diff"] < 0.03
    assert [row["name"] for row in document["tensors"] if row["mismatches"]] == ["ln_f.weight"]
    assert "0 or more" in cli.error("diff", "a", "b", "--norm-rtol", -1)


def test_rows_are_sorted_and_grouped(cli, diff, tmp_path):
    a, b = gradients(), gradients(factor=from_block(1, 0.5))
    b["h.0.mlp.up.weight"][0, 0] = INF

    def names(*flags):
        return [row["name"] for row in diff(a, b, *flags)["tensors"]]

    blocks = ["embed", "h.0", "h.1", "h.2", "h.3"]
    assert names("--group-by", "block", "--sort", "name") == [*blocks, "lm_head", "ln_f"]
    assert names("--group-by", "block", "--top", 1) == ["h.0"]
    assert names("--group-depth", 1, "--sort", "order") == ["embed", "h", "lm_head", "ln_f"]
    assert "h.0: NaN or Inf differs in 1 place\n" in diff(a, b, "--group-by", "block", form="table")
    (keys,) = (row for row in diff(a, b, "--group-by", "kind")["tensors"] if row["name"] == "k_proj")
    x, y = (np.concatenate([wide(side[name]) for name in side if "k_proj" in name]) for side in (a, b))
    assert close(keys["diff_norm"], l2(x - y)) and close(keys["cosine"], x @ y / l2(x) / l2(y))

    recorded = write(tmp_path / "c", b, {"gradtool": json.dumps({"version": 1, "order": list(SHAPES)})})
    rows = cli.json("diff", tmp_path / "a", recorded, "--sort", "order", code=1)["tensors"]
    assert [row["name"] for row in rows] == list(SHAPES)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.tuples(st.floats(), st.floats()), max_size=2), min_size=1, max_size=4))
def test_any_values_get_a_verdict(diff, tensors):
    a, b = (
        {f"h.{at}.w": array([pair[side] for pair in pairs], "F64") for at, pairs in enumerate(tensors)}
        for side in (0, 1)
    )
    is_equal = all(np.array_equal(a[name], b[name], equal_nan=True) for name in a)
    assert (said(diff(a, b)) == ("identical",)) == is_equal
