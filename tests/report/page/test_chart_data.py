"""What a page holds for its script to draw."""

import math
import re
from dataclasses import replace

import pytest

from gradtool.report.diagnosis import Finding
from gradtool.report.page.heat_map import MOST_COLUMNS, MOST_ROWS
from tests.diagnosis.made_up import noisy
from tests.report.page.pages import NAMES, charts_in, page_of, page_of_log, snapshot, steady


def norm_chart(charts):
    return next(chart for chart in charts["lineCharts"] if "gradient norm" in chart["title"])


def heat_cells(charts):
    """Maps (tensor, step) to the log10 norm that the heat map shows, or to the state that it shows in its place."""
    heat = charts["heat"]
    return {
        (heat["names"][tensor], start + offset): heat["key"][shade]["style"] if level is None else level
        for row in zip(heat["tensors"], heat["stepOffsets"], heat["levels"], heat["shades"], strict=True)
        for start, tensor, offset, level, shade in zip(heat["columnSteps"], *row, strict=True)
    }


def test_loss_scale_is_taken_out():
    scales = (1, 1024, 65536)
    run = [snapshot(at, {"a": 6.0 * s, "b": 8.0 * s}, loss_scale=s) for at, s in enumerate(scales)]
    page = page_of(run)
    assert norm_chart(charts_in(page))["lines"][0]["y"] == [10, 10, 10]
    assert heat_cells(charts_in(page))["a", 2] == pytest.approx(math.log10(6), abs=1e-3)
    assert '"norm" class="number">8</td>' in page


def test_binning_keeps_lone_spikes_falls_and_nonfinite_cells():
    names = tuple(f"layer.{at // 2}.{'ab'[at % 2]}" for at in range(300))
    faults = {101: (7, 100.0), 202: (90, math.nan), 303: (151, 0.001), 404: (299, 0.0), 700: (0, math.inf)}
    calm = steady(0, names=names)
    run = [replace(calm, step=step) for step in range(1000)]
    for step, (at, norm) in faults.items():
        run[step] = steady(step, {names[at]: norm}, names)
    charts = charts_in(page_of(run, Finding("nan_backward", 700), order=names))
    cells = heat_cells(charts)
    assert len(charts["heat"]["rows"]) <= MOST_ROWS
    assert len(charts["heat"]["columnSteps"]) <= MOST_COLUMNS + 42
    assert {cell: level for cell, level in cells.items() if level != 0} == {
        (names[7], 101): 2,
        (names[90], 202): "nonfinite",
        (names[151], 303): -3,
        (names[299], 404): "zero",
        (names[0], 700): "nonfinite",
    }
    assert set(range(690, 711)) <= {step for _, step in cells}
    assert norm_chart(charts)["bands"][0]["spans"] == [[202, 202], [700, 700]]


def test_usual_norm_comes_from_before_the_fault():
    run = [snapshot(step, {"a": 1.0 if step < 3 else 1000.0}) for step in range(20)]
    assert charts_in(page_of(run, Finding("diverged", 3)))["heat"]["usual"] == [0]


def test_rows_follow_the_order_and_layouts_may_differ():
    charts = charts_in(page_of([steady(0), steady(1, names=("extra", *NAMES[1:]))]))
    assert charts["heat"]["rows"] == [*NAMES, "extra"]
    absent = {cell for cell, level in heat_cells(charts).items() if level == "missing"}
    assert absent == {("extra", 0), ("embed.weight", 1)}


def test_ranks_are_kept_apart_from_the_whole_and_their_faults_show():
    run = [
        snapshot(0, {"a": 1.0}),
        snapshot(1, {"a": 10.0}, rank=0),
        snapshot(1, {"a": 100.0}, rank=1),
        snapshot(2, {"a": 1.0}),
        snapshot(2, {"a": 5.0}, rank=0),
        snapshot(3, {"a": 1.0}),
        snapshot(3, {"a": 2.0}, rank=0),
        snapshot(3, {"a": math.nan}, rank=1),
    ]
    page = page_of(run, Finding("nan_backward", 3, "a", rank=1))
    charts = charts_in(page)
    lines = {line["name"]: (line["x"], line["y"]) for line in norm_chart(charts)["lines"]}
    assert lines == {"all tensors": ([0, 1, 2], [1, 10, 1]), "largest of one rank": ([1], [100])}
    assert list(heat_cells(charts).values()) == [0, 1, 0, "nonfinite"]
    assert re.findall("<h3>(.*?)</h3>", page) == ["Rank 1", "All ranks", "Rank 0"]


def test_a_long_line_is_thinned_but_keeps_every_step_near_a_finding():
    losses = noisy([5 - step / 30_000 for step in range(100_000)])
    losses[54_321] = 90.0
    charts = charts_in(page_of_log(loss=losses))
    (line,) = charts["lineCharts"][0]["lines"]
    assert [mark["step"] for mark in charts["marks"]] == [54_321]
    assert len(line["x"]) <= 21_000
    assert line["y"][line["x"].index(54_321)] == 90
    assert set(range(54_200, 54_500)) <= set(line["x"])


def test_the_heat_map_has_every_step_near_a_finding():
    calm = steady(0)
    run = [replace(calm, step=step) for step in range(3000)]
    heat = charts_in(page_of(run, findings=[Finding("spike", 1234)]))["heat"]
    assert set(range(1220, 1250)) <= set(heat["columnSteps"])


def test_a_finding_s_tensor_does_not_hide_a_nan_in_its_cell():
    names = tuple(f"layers.{at // 10}.part{at % 10}" for at in range(100))
    run = [steady(step, {names[12]: math.nan} if step == 5 else {}, names) for step in range(9)]
    cells = heat_cells(charts_in(page_of(run, findings=[Finding("spike", 5, names[15])], order=names)))
    assert cells[names[12], 5] == "nonfinite"
