import math

import numpy as np
import pytest
from safetensors import safe_open

from gradtool.summary import SPAN
from tests.support import INF, NAN, array, close, l2, read, run_process, wide, write, write_slices


def test_figures_across_dtypes_prefixes_and_shardings(cli, backend, tmp_path):
    rng = np.random.default_rng(0)
    a = {"big": array(rng.normal(size=(700, 500))), "small": array(rng.normal(size=9)), "same": array([1, 2])}
    b = {
        "module._orig_mod." + name: array(values + 0.3 * (name == "small"), "BF16")
        for name, values in a.items()
    }
    assert a["big"].size > SPAN
    boxes = [
        {"big": np.s_[:, :123], "small": np.s_[:4,], "same": np.s_[:,]},
        {"big": np.s_[:, 123:], "small": np.s_[4:,]},
    ]
    document = cli.json(
        "diff", write_slices(tmp_path / "a", a, boxes), write(tmp_path / "b", b), *backend, code=1
    )
    assert [row["name"] for row in document["tensors"]] == ["small", "big", "same"]
    pairs = {name: (wide(x), wide(y)) for (name, x), y in zip(a.items(), b.values(), strict=True)}
    pairs["total"] = tuple(np.concatenate(side) for side in zip(*pairs.values(), strict=True))
    for row in [*document["tensors"], {"name": "total", **document["total"]}]:
        x, y = pairs[row["name"]]
        assert close(row["dot"], math.fsum(x * y))
        assert close(row["cosine"], math.fsum(x * y) / l2(x) / l2(y))
        assert close(row["diff_norm"], l2(x - y))
        assert close(row["relative_diff"], l2(x - y) / max(l2(x), l2(y)))
        assert (row["max_abs_diff"], row["mismatches"]) == (abs(x - y).max(), (x != y).sum())


def test_tolerances(cli, backend, tmp_path):
    a, b = write(tmp_path / "a", {"w": [100, 0.5]}), write(tmp_path / "b", {"w": [101, 0]})
    flags = ([], ["--atol", 1], ["--atol", 0.99], ["--rtol", 0.01], ["--rtol", 0.01, "--atol", 0.5])
    assert [cli("diff", a, b, *tolerance, *backend).code for tolerance in flags] == [1, 0, 1, 1, 0]
    assert not cli.json("diff", a, b, "--atol", 1)["identical"]
    assert cli.json("diff", a, a, *backend)["identical"]


def test_what_cannot_be_compared_is_listed(cli, tmp_path):
    a = write(tmp_path / "a", {"w": [1], "only_a": [1], "shape": [[1, 2]]})
    b = write(tmp_path / "b", {"w": [1], "only_b": [1], "shape": [1, 2]})
    document = cli.json("diff", a, b, "--atol", 9, code=1)
    assert (document["only_in_a"], document["only_in_b"]) == (["only_a"], ["only_b"])
    assert document["shape_mismatches"] == [{"name": "shape", "shape_a": [1, 2], "shape_b": [2]}]
    assert all(
        word in cli("diff", a, b, "--format", form).out
        for word in ("only_a", "only_b", "shape")
        for form in ("table", "csv")
    )
    assert cli.json("diff", a, b, "--include", "only_a", code=1)["only_in_a"] == ["only_a"]


def test_a_prefix_that_matters_is_kept(cli, tmp_path):
    a, b = write(tmp_path / "a", {"w": [1], "module.w": [2]}), write(tmp_path / "b", {"module.w": [2]})
    assert cli.json("diff", a, b, code=1)["only_in_a"] == ["w"]


def test_nonfinite_entries(cli, backend, tmp_path):
    a = write(tmp_path / "a", {"w": [[NAN, INF, INF], [1, NAN, 3]]})
    b = write(tmp_path / "b", {"w": [[NAN, INF, -INF], [INF, 0, 7]]})
    (row,) = cli.json("diff", a, b, "--atol", 99, *backend, code=1)["tensors"]
    assert (row["nonfinite_indices"], row["dot"], row["diff_norm"]) == ([[0, 2], [1, 0], [1, 1]], 21, 4)
    assert cli.json("diff", a, a, *backend)["identical"]


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_the_cosine_survives_the_ends_of_float64(cli, backend, tmp_path, scale):
    a, b = (
        write(tmp_path / name, {"w": array(values, "F64") * scale, "z": [0]})
        for name, values in (("a", [3, 4]), ("b", [4, 3]))
    )
    assert close(cli.json("diff", a, b, *backend, code=1)["total"]["cosine"], 0.96)


def test_complex_values_and_loss_scales(cli, backend, tmp_path):
    a, b = (
        write(tmp_path / "a", {"w": array([6 + 8j], "C64")}),
        write(tmp_path / "b", {"w": array([3 + 4j], "C64")}),
    )
    total = cli.json("diff", a, b, *backend, code=1)["total"]
    assert (total["max_abs_diff"], total["dot"]) == (5, 50)
    assert cli.json("diff", a, b, "--loss-scale", 2, "--loss-scale", 1, *backend)["identical"]


def test_a_mean_is_summed_in_float64_and_rounded_once(cli, backend, tmp_path):
    rng = np.random.default_rng(0)
    ranks = [
        {
            "n": array([rank], "I32"),
            "w": array(rng.normal(size=SPAN + 3) * 15000, "F16").clip(-6e4, 6e4),
            "b": array([rank]),
        }
        for rank in range(3)
    ]
    paths = [
        write(tmp_path / f"rank{at}", tensors, {"run": "x", "rank": str(at)})
        for at, tensors in enumerate(ranks)
    ]
    cli.dump("combine", *paths, "--mean", "-o", tmp_path / "out", *backend)
    stored = read(tmp_path / "out")
    assert (
        stored["w"].tobytes()
        == (sum(wide(tensors["w"]) for tensors in ranks) / 3).astype(np.float16).tobytes()
    )
    assert (stored["n"].item(), stored["b"].item()) == (0, 1)
    with safe_open(tmp_path / "out", "np") as file:
        assert file.metadata() == {"format": "pt", "run": "x"}


def test_scales_follow_the_order_given(cli, tmp_path):
    late, early = (
        write(tmp_path / "step_10", {"w": array([5], "F16")}),
        write(tmp_path / "step_2", {"w": array([1], "BF16")}),
    )
    stored = read(run_process("combine", late, early, "--scale", "1/2", "--scale", -1, "-o", "-").stdout)["w"]
    assert (stored.item(), stored.dtype) == (1.5, np.float32)


@pytest.mark.parametrize(("dtype", "stored"), [("fp16", INF), ("F8_E4M3", NAN), ("F4", 6)])
def test_an_overflow_on_storing_is_reported(cli, backend, tmp_path, dtype, stored):
    source = write(tmp_path / "in", {"w": [1e6, 1e-12, 1, INF]})
    total = cli.dump(
        "combine", source, "--scale", 1, "--dtype", dtype, "-o", tmp_path / "out", *backend, code=1
    )["total"]
    assert (total["overflowed"], total["underflowed"]) == (1 + (dtype == "F4"), 1)
    np.testing.assert_equal(wide(read(tmp_path / "out")["w"])[:3], [stored, 0, 1])


def test_inputs_that_do_not_match(cli, tmp_path):
    a, b, c = (
        write(tmp_path / "a", {"w": [1]}),
        write(tmp_path / "b", {"v": [1]}),
        write(tmp_path / "c", {"w": [1, 2]}),
    )
    out = ["-o", tmp_path / "out"]
    assert "do not both have" in cli.error("combine", a, b, "--mean", *out)
    assert "F32 [2] here" in cli.error("combine", a, c, "--mean", *out)
    assert "2 inputs, 1 scale" in cli.error("combine", a, a, "--scale", 1, *out)
    assert "--mean" in cli.error("combine", a, *out)
    assert "F4" in cli.error("combine", a, "--mean", "--dtype", "F4", *out)
    assert not (tmp_path / "out").exists()


def test_integers_are_compared_exactly_or_not_at_all(cli, backend, tmp_path):
    a, b = (write(tmp_path / name, {"n": np.array([2**53 + at])}) for at, name in enumerate("ab"))
    assert "--integers" in cli.error("diff", a, b)
    assert [cli("diff", a, other, "--integers", *backend).code for other in (a, b)] == [0, 1]


@pytest.mark.parametrize("scale", [["1"], ["1/1024", "--no-unscale"]])
def test_a_recorded_loss_scale_is_taken_out_once(cli, tmp_path, scale):
    source = write(tmp_path / "in", {"w": [2048]}, {"gradtool": '{"version": 1, "loss_scale": 1024}'})
    cli.dump("combine", source, "--scale", *scale, "-o", tmp_path / "out")
    assert cli.total(tmp_path / "out") == read(tmp_path / "out")["w"].item() == 2


def test_a_flag_says_whether_scales_are_of_true_or_stored_values(cli, tmp_path):
    a, b = (
        write(tmp_path / name, {"w": [value]}, {"gradtool": '{"version": 1, "loss_scale": 2}'})
        for name, value in (("a", 8), ("b", 16))
    )

    def combined(*flags):
        done = cli("combine", a, b, *flags, "--force", "-o", tmp_path / "out")
        assert done.code == 0
        return read(tmp_path / "out")["w"].item(), done.err

    halves = ["--scale", 0.5, "--scale", 0.5]
    assert "to divide it once" in combined(*halves)[1]
    assert combined("--scale", 0.25, "--scale", 0.25)[0] == 3
    for weights in (halves, ["--mean"]):
        assert combined(*weights)[0] == combined(*weights, "--unscale")[0] == 6
        assert combined(*weights, "--no-unscale") == (12, "")
        assert combined(*weights, "--unscale", "--loss-scale", 4) == (3, "")
    assert "as stored" in cli.error("combine", a, "--mean", "--no-unscale", "--loss-scale", 2, "-o", "-")


def test_a_mean_at_the_limit_of_float64(cli, tmp_path):
    source = write(tmp_path / "in", {"w": array([1.5e308], "F64")})
    assert (
        cli.dump("combine", source, source, "--mean", "-o", tmp_path / "out")["total"]["norms"]["2"]
        == 1.5e308
    )


def test_places_beyond_the_first_span_and_any_number_of_threads(cli, backend, tmp_path):
    rng = np.random.default_rng(0)
    a, b = (array(rng.normal(size=(5, SPAN + 1)), "BF16") for _ in "ab")
    b[2, 7] = b[4, SPAN] = NAN
    paths = [write(tmp_path / name, {"u": array([1], "BF16"), "w": w}) for name, w in (("a", a), ("b", b))]
    one, three = (cli.json("diff", *paths, "--threads", threads, *backend, code=1) for threads in (1, 3))
    assert one == three
    assert one["tensors"][0]["nonfinite_indices"] == [[2, 7], [4, SPAN]]
