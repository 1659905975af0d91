"""Dumps whose ranks hold flat runs of the tensors, as under ZeRO, held against the same tensors in one file."""

import itertools
import json
import math

import numpy as np
import pytest
import torch

import gradtool
from gradtool.formats.header import read_header
from gradtool.formats.provenance import Provenance, read_provenance
from tests.support import NAN, array, files_in, l2, read, write

SHAPES = {"w": (7, 5), "scalar": (), "empty": (0, 3), "conv": (3, 4, 5), "bias": (9,), "last": (2, 3)}
CUTS = (0, 13, 43, 43, 89, 100, 111)  # within rows; rank 2 holds nothing


def tensors(dtype="F32"):
    generator = np.random.default_rng(0)
    return {name: array(generator.normal(size=shape), dtype) for name, shape in SHAPES.items()}


def boxes_of(shape, start, stop):
    """The largest box that begins at each position."""
    while start < stop:
        at = [int(index) for index in np.unravel_index(start, shape)]
        box = []
        for axis in range(len(shape)):
            inner = math.prod(shape[axis + 1 :])
            if start % inner == 0 and inner <= stop - start:
                box = [*[1] * axis, min(shape[axis] - at[axis], (stop - start) // inner), *shape[axis + 1 :]]
                break
        yield [at, box]
        start += math.prod(box)


def write_runs(folder, whole, cuts=CUTS, change=lambda record: None):
    for rank, (low, high) in enumerate(itertools.pairwise(cuts)):
        stored, boxes, first = {}, {}, 0
        for name, values in whole.items():
            start, stop = max(low - first, 0), min(high - first, values.size)
            if start < stop or (not values.size and rank == 0):
                stored[name], boxes[name] = (
                    values.reshape(-1)[start:stop],
                    [*boxes_of(values.shape, start, stop)],
                )
            first += values.size
        record = {"version": 1, "step": 3, "order": [*whole], "rank": rank, "world_size": len(cuts) - 1}
        record |= {"shapes": {name: values.shape for name, values in whole.items()}, "boxes": boxes}
        change(record)
        write(folder / f"rank{rank}.safetensors", stored, {"gradtool": json.dumps(record)})
    return folder


def both(tmp_path, whole):
    record = json.dumps({"version": 1, "step": 3, "order": [*whole]})
    one = write(tmp_path / "whole.safetensors", whole, {"gradtool": record})
    return write_runs(tmp_path / "run" / "step_3", whole), one


def assert_alike(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected.keys() - {"path", "slices"}:
            assert_alike(found[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    else:
        assert found == (pytest.approx(expected, rel=1e-12) if isinstance(expected, float) else expected)


def assert_holds(path, expected):
    loaded = gradtool.load_grads(path)
    assert [*loaded] == [*expected]
    assert all(torch.equal(loaded[name], torch.as_tensor(values)) for name, values in expected.items())


@pytest.mark.parametrize("dtype", ["F32", "BF16"])
@pytest.mark.parametrize("command", ["norm", "check", "stats", "info"])
def test_reports_are_those_of_the_whole(cli, tmp_path, command, dtype):
    folder, one = both(tmp_path, tensors(dtype))
    assert_alike(cli.dump(command, folder)["tensors"], cli.dump(command, one)["tensors"])
    assert cli(command, folder.parent).err == ""


def test_a_nan_is_placed_in_the_whole(cli, tmp_path):
    whole = tensors()
    whole["w"][2] = whole["conv"][2, 2, 4] = whole["scalar"][()] = NAN
    folder, one = both(tmp_path, whole)
    assert_alike(cli.dump("check", folder, code=1)["tensors"], cli.dump("check", one, code=1)["tensors"])


def test_loading_comparing_and_combining(cli, tmp_path):
    whole = tensors()
    folder, one = both(tmp_path, whole)
    other = write_runs(tmp_path / "other", whole, (0, 1, 37, 111))
    assert_holds(folder, whole)
    assert cli("diff", folder, one).code == cli("diff", folder, other).code == 0
    assert cli("combine", folder, other, "--mean", "-o", tmp_path / "mean.safetensors").code == 0
    assert_holds(tmp_path / "mean.safetensors", whole)
    assert "safetensors already" in cli.error("convert", folder, "-o", tmp_path / "converted.safetensors")


@pytest.mark.parametrize("rule", [["--max-norm", 1], ["--max-value", 0.3], ["--agc", 0.01]])
def test_clipping(cli, tmp_path, rule):
    folder, one = both(tmp_path, tensors())
    rule = [*rule, *["--weights", one] * ("--agc" in rule)]
    assert cli("clip", one, *rule, "-o", tmp_path / "expected.safetensors").code == 0
    assert cli("clip", folder, *rule, "-o", tmp_path / "new").code == 0
    assert cli("clip", folder, *rule, "--in-place").code == 0
    assert_holds(folder, gradtool.load_grads(tmp_path / "expected.safetensors"))
    assert files_in(tmp_path / "new") == files_in(folder)


def test_one_file_is_measured_as_it_is(cli, tmp_path):
    path = write_runs(tmp_path / "step_3", tensors()) / "rank1.safetensors"
    assert "one shard of a larger dump" in cli("norm", path).err
    assert cli.total(path) == pytest.approx(l2(*read(path).values()))
    assert_holds(write_runs(tmp_path / "only", tensors(), (0, 111)) / "rank0.safetensors", tensors())


def test_a_lost_rank(cli, tmp_path):
    folder = write_runs(tmp_path / "step_3", tensors())
    (folder / "rank5.safetensors").unlink()
    assert "rank" in cli.error("norm", folder)
    outcome = cli("norm", folder, "--salvage", "--format", "json")
    assert "lost bias, last" in outcome.err
    assert [one["name"] for one in outcome.json["dumps"][0]["tensors"]] == ["w", "scalar", "empty", "conv"]


def test_a_last_box_of_zeros_is_no_killed_save(cli, tmp_path):
    whole = tensors()
    whole["w"][2] = 0
    assert cli("check", write_runs(tmp_path / "step_3", whole)).err == ""


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([[[0, 0], [2, 5]]], "'w' has boxes of 10 elements, but is stored with shape [13]"),
        ([[[0, 0], [1, 13]]], "outside the full tensor's shape [7, 5]"),
        ([[[0], [13]]], "outside the full tensor's shape [7, 5]"),
        ([[[0, 0], [2, 5]], [[0, 0], [1, 3]]], "overlap"),
        ([[[0], [1, 13]]], "metadata is damaged"),
        ([[0, 13]], "metadata is damaged"),
    ],
)
def test_damaged_boxes(cli, tmp_path, boxes, cause):
    def change(record):
        if record["rank"] == 0:
            record["boxes"]["w"] = boxes

    assert cause in cli.error("norm", write_runs(tmp_path / "step_3", tensors(), change=change))


@pytest.mark.parametrize("boxes", [{}, {"s": (((), ()),), "w": (((1, 2), (1, 3)), ((2, 0), (4, 5)))}])
def test_the_record_is_read_as_written(tmp_path, boxes):
    record = Provenance(boxes=boxes)
    assert read_provenance(read_header(str(write(tmp_path / "a", {}, record.as_metadata())))[0]) == record
