"""The pages in Chromium: with a mouse, on a phone, in dark mode and on paper."""

import io
import math
import re

import numpy as np
import pypdfium2
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from gradtool.report.diagnosis import Finding
from tests.diagnosis.made_up import noisy
from tests.report.page.pages import NAMES, page_of, page_of_log, snapshot, steady
from tests.support import ROOT, SAMPLES

HOSTILE = (
    "</script><script>window.hacked=1</script>",
    "<!--<script>",
    '"><img src=missing.png onerror="window.hacked=1">',
    '<a href="javascript:window.hacked=1">link</a>',
    "<b>bold</b><br>&amp;&#60;",
    "%{x} %{y:.2f}<extra>e</extra>",
    "$title ${script} $\\alpha$",
    "__proto__",
)
INVISIBLE = "bad\udcff\u202e\x1b\0name"
INVISIBLE_SPELLED = r"bad\udcff\u202e\x1b\x00name"
PHONE = {"viewport": {"width": 390, "height": 664}, "has_touch": True, "is_mobile": True}
STORED = ROOT / "tests" / "stored" / "v1"
COMMANDS = {
    "diverged": ["diagnose", SAMPLES / "diverged_run"],
    "miswired": ["diagnose", STORED / "miswired"],
    "spiked": ["diagnose", STORED / "spiked"],
    "sweep": ["compare", SAMPLES / "sweep"],
    "pair": ["compare", SAMPLES / "sweep" / "a", SAMPLES / "sweep" / "d"],
}
each_kind_of_page = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)


def place(tab, figure, across, down=0.5):
    """The point on the screen at these shares of a figure's plot."""
    plot = tab.locator(f"{figure} .plot").first
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    box = plot.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def hover_text(tab, figure, across, down=0.5):
    tab.mouse.move(*place(tab, figure, across, down))
    return tab.inner_text("#readout")


def ticks(tab, axis):
    return [
        [float(label) for label in labels.locator("span").all_inner_texts()]
        for labels in tab.locator(axis).all()
    ]


def names_in(tab, section):
    return tab.locator(f"{section} td:first-child:visible").all_inner_texts()


def test_page_of_a_dead_run(open_page):
    run = [
        steady(step, {"embed.weight": 1 + step % 3 / 4}, loss=5 - step / 10, lr=1e-3, partial=step == 7)
        for step in range(30)
    ]
    run[12] = steady(12, {"head.weight": 40.0}, loss=4.5)
    run.append(steady(30, dict.fromkeys(NAMES[:2], math.nan) | {"head.weight": 9.0}, loss=2.0))
    run += [steady(step, dict.fromkeys(NAMES, math.nan), loss=math.nan) for step in (31, 32)]
    verdict = Finding(
        "nan_backward", 30, NAMES[1], evidence="Two tensors hold NaN.", advice="Look at block 0."
    )
    spike = Finding(
        "row_spike", 12, "head.weight", evidence="Two rows hold most of the norm.", rows=(17, 4021)
    )
    tab = open_page(page_of(run, verdict, [spike]))

    for words in ("nan_backward", "30", NAMES[1], verdict.evidence, verdict.advice):
        assert words in tab.inner_text("#verdict")
    assert "17, 4021" in tab.inner_text("#findings")
    assert "step 7" in tab.inner_text("#partial")
    assert (tab.locator("path.band.nonfinite").count(), tab.locator("path.band.partial").count()) == (2, 1)
    assert hover_text(tab, ".line-chart", 10.5 / 33) == "step 10\nloss: 4"
    assert hover_text(tab, ".line-chart", 31.5 / 33) == "step 31\nNaN or Inf"
    assert tab.locator("#heat .rows span").all_inner_texts() == list(NAMES)
    assert hover_text(tab, "#heat", 12.5 / 33, 3.5 / 4) == "step 12\nhead.weight\nnorm 40, 40x its median"
    assert hover_text(tab, "#heat", 30.5 / 33, 1.5 / 4) == f"step 30\n{NAMES[1]}\nNaN or Inf"
    assert names_in(tab, "#tensors") == [NAMES[1], NAMES[0], NAMES[3], NAMES[2]]


def test_hostile_text_stays_text(open_page):
    names = (*HOSTILE, INVISIBLE)
    shown = [*HOSTILE, INVISIBLE_SPELLED]
    everything, everything_shown = " ".join(names), " ".join(shown)
    run = [steady(step, names=names, path=everything) for step in range(5)]
    verdict = Finding(HOSTILE[4], 4, everything, evidence=everything, advice=everything)
    findings = [Finding("spike", 2, name, evidence=everything) for name in HOSTILE[:6]]
    tab = open_page(page_of(run, verdict, findings, names, everything))

    assert tab.title() == everything_shown
    assert tab.inner_text("#verdict").count(everything_shown) == 3
    assert sorted(names_in(tab, "#tensors")) == sorted(shown)
    for row, (label, name) in enumerate(
        zip(tab.locator("#heat .rows span").all_inner_texts(), shown, strict=True)
    ):
        assert re.fullmatch(".+".join(map(re.escape, label.split("…"))), name)
        assert hover_text(tab, "#heat", 0.1, (row + 0.5) / len(names)).splitlines()[1] == name
    assert all(name in hover_text(tab, ".line-chart", 0.5) for name in HOSTILE[:6])
    assert tab.locator("body a, body img, main script").count() == 0
    assert tab.evaluate("window.hacked") is None


@pytest.mark.parametrize(
    ("run", "charts"),
    [
        pytest.param(
            [snapshot(5, dict(zip(NAMES, (1e-300, 0.0, 3.0, 1e300), strict=True)))], 2, id="one step"
        ),
        pytest.param([steady(5, dict.fromkeys(NAMES, math.nan), loss=math.nan, rank=3)], 3, id="all NaN"),
        pytest.param([snapshot(5, {}, partial=True)], 1, id="nothing salvaged"),
    ],
)
def test_thin_runs_still_draw(open_page, run, charts):
    tab = open_page(page_of(run))
    assert tab.locator("figure:has(path)").count() == charts
    assert "Tensors at step 5" in tab.inner_text("#tensors")


@pytest.mark.parametrize(
    "losses", [[0.0] * 9, [-3.0, -2.0] * 5, [1e308, -1e308, 5e-324] * 3, [1.00001, 1.00002] * 5]
)
def test_any_values_get_an_axis(open_page, losses):
    (labels,) = ticks(open_page(page_of_log(loss=losses)), ".y-axis")
    assert len(labels) == len(set(labels)) > 1


def test_page_of_a_log_alone(open_page):
    tab = open_page(page_of_log(loss=noisy([1.3, 6, 24, 17, 12], [9] * 55), lr=[0.01] * 60))
    assert "The run diverged" in tab.inner_text("#verdict")
    assert tab.locator("figcaption b").all_inner_texts() == ["loss", "learning rate"]
    assert tab.locator("#layers, #tensors").count() == 0
    assert "per-tensor gradients" in tab.inner_text("#notes")


def test_an_inconclusive_page_is_not_green(open_page):
    assert open_page(page_of_log(loss=[3, 2, 1])).get_attribute("#verdict", "class") == "unsure"


def test_a_spike_s_page_has_its_cause_the_update_and_the_logits(open_page, written):
    tab = open_page(written(*COMMANDS["spiked"]))
    assert {"norm of the update", "largest attention logit"} <= set(
        tab.locator("figcaption b").all_inner_texts()
    )
    assert re.search(r"step\s+40\s+cause\s+data.*5, 6, 7, 8", tab.inner_text("#findings"), re.DOTALL)


def test_long_names_keep_their_numbers_and_break_between_parts(open_page):
    start, end = "base_model.model.language_model.", ".default.weight"
    middles = [
        f"layers.{at}.block_sparse_moe.shared_experts.gate_proj.lora_{half}"
        for at in (9, 27)
        for half in "AB"
    ]
    names = [start + middle + end for middle in middles]
    verdict = Finding("diverged", 4, names[2], evidence=f"It rose first in {names[2]}, {names[3]}.")
    tab = open_page(page_of([steady(step, names=names) for step in range(5)], verdict, order=names))
    short = [f"…{middle}…" for middle in middles]
    assert tab.locator("#heat .rows span").all_inner_texts() == short
    assert sorted(names_in(tab, "#tensors")) == sorted(short)
    for section in ("#verdict", "#layers", "#tensors"):
        assert tab.inner_text(section).count(start) == 1
    assert names[2] in hover_text(tab, "#heat", 0.5, 0.6)
    tab.set_viewport_size({"width": 400, "height": 800})
    lines_of_each_part = """code => [...code.childNodes].filter(node => node.data).map(node => {
        const range = document.createRange();
        range.selectNode(node);
        return range.getClientRects().length;
    })"""
    code = tab.locator("#verdict dd code").last
    assert code.evaluate("code => code.getClientRects().length") > 1
    assert set(code.evaluate(lines_of_each_part)) == {1}


@each_kind_of_page
def test_a_phone_shows_the_whole_run_and_nothing_lies_beyond_its_edge(open_page, written, command):
    tab = open_page(written(*command), **PHONE)
    boxes = tab.evaluate(
        """[...document.querySelectorAll("main :not(svg *)")].map((element) => element.getBoundingClientRect())
        .filter((box) => box.width).map((box) => [box.left, box.right])"""
    )
    assert np.min(boxes) >= 0 and np.max(boxes) <= 390
    assert tab.is_disabled("#zoom-all")
    assert min(plot.bounding_box()["width"] for plot in tab.locator(".plot").all()) > 200
    # A crushed table would break its numbers and short words into several lines.
    cells = tab.locator("td + td:visible").evaluate_all(
        "cells => cells.map(cell => [cell.innerText.length, cell.offsetHeight])"
    )
    assert cells and all(height < 30 for length, height in cells if length < 25)


def test_a_swipe_scrolls_a_tap_reads_and_a_button_zooms(open_page, written):
    tab = open_page(written(*COMMANDS["diverged"]), **PHONE)
    touch = tab.context.new_cdp_session(tab)

    def swipe(right, down):
        x, y = place(tab, ".line-chart", 0.3)
        before = tab.evaluate("scrollY")
        for at in range(11):
            point = {"x": x + right * at / 10, "y": y + down * at / 10}
            touch.send(
                "Input.dispatchTouchEvent",
                {"type": "touchMove" if at else "touchStart", "touchPoints": [point]},
            )
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        return before

    swipe(120, 0)
    tab.touchscreen.tap(*place(tab, ".line-chart", 25.5 / 36))
    assert tab.inner_text("#readout").startswith("step 25\ndiverged")
    assert tab.inner_text("#in-view") == "steps 0 to 35"
    tab.tap("#zoom-in")
    assert tab.inner_text("#in-view") == "steps 19 to 31"
    before = swipe(0, -150)
    tab.wait_for_function("before => scrollY > before + 80", arg=before)
    assert tab.inner_text("#in-view") == "steps 19 to 31"


def luminance(color):
    """As WCAG defines it."""
    channels = np.array([float(part) for part in re.findall(r"[\d.]+", color)[:3]]) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return float(linear @ [0.2126, 0.7152, 0.0722])


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("command", [COMMANDS["diverged"], COMMANDS["pair"]], ids=["diverged", "pair"])
def test_text_and_lines_stand_out_in_each_colour_scheme(open_page, written, command, scheme):
    tab = open_page(written(*command), color_scheme=scheme)
    pairs = tab.evaluate(
        """() => {
        const behind = (element) => {
            const color = getComputedStyle(element).backgroundColor;
            return color === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : color;
        };
        const hasText = (element) => [...element.childNodes].some((node) => node.data?.trim());
        const texts = [...document.querySelectorAll("main :not(:disabled)")].filter(hasText);
        return [
            ...texts.map((element) => [getComputedStyle(element).color, behind(element)]),
            ...[...document.querySelectorAll("path.line")].map((line) => [getComputedStyle(line).stroke, behind(line)]),
        ];
    }"""
    )
    for pair in set(map(tuple, pairs)):
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) > 4, pair
    brightness = np.mean(Image.open(io.BytesIO(tab.screenshot())).convert("L"))
    assert brightness < 60 if scheme == "dark" else brightness > 200


def test_print_from_a_wide_dark_window_fits_a4_and_shows_the_fault(open_page):
    losses = [*noisy([3 - step / 100 for step in range(190)]), *[math.nan] * 10]
    tab = open_page(page_of_log(loss=losses), color_scheme="dark", viewport={"width": 1900, "height": 900})
    (sheet,) = pypdfium2.PdfDocument(tab.pdf(format="A4"))
    assert "NaN or Inf" in sheet.get_textpage().get_text_range()
    pixels = np.array(sheet.render(scale=1).to_pil().convert("RGB")).astype(int)
    assert pixels.mean() > 230
    # The band of the last twentieth of the run is a tall, light red box near the right margin.
    is_band = (pixels[..., 0] > 220) & (pixels[..., 0] - pixels[..., 1] > 30)
    is_band[:, :60] = False  # the verdict's red border
    columns = np.flatnonzero(is_band.sum(axis=0) > 100) / pixels.shape[1]
    assert 0.84 < columns.min() < columns.min() + 0.03 < columns.max() < 0.95


@pytest.mark.parametrize("command", ["diagnose", "timeline"])
def test_unreadable_dumps_give_a_banner_with_the_terminal_s_notices(open_page, cli, tmp_path, command):
    (run := tmp_path / "run").mkdir()
    for step in range(40):
        gradient = {"layer.weight": torch.full((4, 4), 1 + step % 3 / 10)}
        save_file(gradient, run / f"grads_step_{step}.safetensors")
    (run / "log.csv").write_text(
        "step,loss\n" + "".join(f"{step},{5 / (1 + step / 5)}\n" for step in range(40))
    )
    page = tmp_path / "page.html"
    cli(command, run, "--html", page)
    assert open_page(page.read_text()).get_attribute("#verdict", "class") == "good"

    for step in (38, 39):
        (run / f"grads_step_{step}.safetensors").write_bytes(b"\xff" * 100)
    said = cli(command, run, "--html", page).err
    tab = open_page(page.read_text(), **PHONE)
    assert tab.get_attribute("#verdict", "class") == "unsure"
    assert "2 inputs" in tab.inner_text("#unread") and tab.locator("#unread").bounding_box()["y"] < 200
    assert "grads_step_38" in said and "grads_step_39" in said
    assert tab.locator("#notices p").all_inner_texts() == [
        line.removeprefix("gradtool: ") for line in said.splitlines()
    ]


def test_zooming_to_the_onset_of_a_long_run_shows_each_step(open_page):
    losses = noisy(np.linspace(5, 2, 150_000), [3, 6, 20], [40] * 49_997)
    tab = open_page(page_of_log(loss=losses))
    tab.click("#zoom-mark")
    first, last = map(int, re.findall(r"\d+", tab.inner_text("#in-view")))
    assert first < 150_000 < last == first + 40
    for at, step in enumerate(range(first, last + 1)):
        lines = hover_text(tab, ".line-chart", (at + 0.5) / 41).splitlines()
        assert (lines[0], lines[-1]) == (f"step {step}", f"loss: {losses[step]:.6g}")


@pytest.mark.parametrize("figure", [".line-chart", "#heat"])
def test_one_zoom_to_three_steps_moves_all_charts_and_refits_them(open_page, written, figure):
    tab = open_page(written(*COMMANDS["diverged"]))
    whole = ticks(tab, ".y-axis")
    tab.mouse.move(*place(tab, figure, 24.5 / 36))
    tab.mouse.down()
    tab.mouse.move(*place(tab, figure, 26.5 / 36))
    tab.mouse.up()
    assert ticks(tab, ".x-axis") == [[24, 25, 26]] * 4
    assert max(whole[0]) >= 100 and 3 < min(ticks(tab, ".y-axis")[0]) < max(ticks(tab, ".y-axis")[0]) < 6
    tab.mouse.dblclick(*place(tab, figure, 0.5))
    assert ticks(tab, ".y-axis") == whole


@pytest.mark.parametrize("blamed", [31, 35, 39])
def test_the_cell_of_the_first_nan_names_the_verdict_s_tensor(open_page, blamed):
    names = tuple(f"layers.{at // 10}.part{at % 10}" for at in range(100))
    run = [
        steady(step, dict.fromkeys(names[:40], math.nan) if step == 7 else {}, names) for step in range(10)
    ]
    tab = open_page(page_of(run, Finding("nan_backward", 7, names[blamed]), order=names))
    assert hover_text(tab, "#heat", 0.75, 0.35) == f"step 7\n{names[blamed]}\nNaN or Inf"


def test_of_thirty_checkpoints_the_one_to_resume_from_is_on_the_first_screen(open_page, written, tmp_path):
    (run := tmp_path / "run").mkdir()
    for step in range(10, 301, 10):
        (run / f"checkpoint-{step}").mkdir()
        save_file(
            {"layer.weight": torch.full((4, 4), 1 + step / 1000)},
            run / f"checkpoint-{step}" / "model.safetensors",
        )
    losses = noisy(np.linspace(5, 2, 55), [6, 20], [40] * 243)
    (run / "log.csv").write_text(
        "step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in enumerate(losses, 1))
    )
    tab = open_page(written("diagnose", run), **PHONE)
    best, *others = names_in(tab, "#checkpoints")
    assert (best, others[0]) == (str(run / "checkpoint-50"), str(run / "checkpoint-300"))
    box = tab.locator("#verdict dd", has_text=best).bounding_box()
    assert box["y"] + box["height"] < 400


def test_a_miswired_step_s_cause_is_on_the_first_screen(open_page, written, cli):
    cause = cli.json(*COMMANDS["miswired"], code=1)["verdict"]["figures"]["cause"]
    tab = open_page(written(*COMMANDS["miswired"]), **PHONE)
    assert tab.locator("#verdict dd", has_text=cause).bounding_box()["y"] < 400


def logs_that_part(folder, names):
    """All but the first turn up from step 60."""
    for at, name in enumerate(names):
        rows = (f"{step},{2 + 5 / step + at * max(step - 59, 0) / 10}\n" for step in range(1, 101))
        (folder / f"{name}.csv").write_text("step,loss\n" + "".join(rows))
    return [folder / f"{name}.csv" for name in names]


def test_two_runs_are_overlaid_and_their_first_difference_is_marked(written, tmp_path, open_page):
    tab = open_page(written("compare", *logs_that_part(tmp_path, ["a", "<img src=x>"])))
    assert "step 60" in tab.inner_text("#verdict.bad h2")
    assert (tab.locator("path.line").count(), tab.locator("path.focus").count()) == (2, 1)
    assert hover_text(tab, ".line-chart", 0.594).startswith(
        "step 60\nfirst difference\n<img src=x>.csv: 2.18333"
    )
    assert "<img src=x>.csv" in tab.inner_text("#over-time") and not tab.locator("body img").count()


def test_a_sweep_s_page_has_each_run_and_the_failed_ones_do_not_set_the_scale(written, tmp_path, open_page):
    tab = open_page(written("compare", *logs_that_part(tmp_path, [f"run{at}" for at in range(10)])))
    assert (tab.locator("path.line").count(), tab.locator(".compared tbody tr.red").count()) == (10, 9)
    assert max(ticks(tab, ".y-axis")[0]) <= 21  # the healthy run is at most 7, and the worst reaches 39


def test_a_comparison_s_page_shows_an_unreadable_run(written, tmp_path, open_page):
    tab = open_page(written("compare", *logs_that_part(tmp_path, ["run0"]), tmp_path / "lost.csv"))
    assert "lost.csv" in tab.inner_text("#notices") and tab.is_visible("#unread")
    assert tab.get_attribute("#verdict", "class") == "unsure"


def write_log(path, losses, every=1):
    path.write_text("step,loss\n" + "".join(f"{every * at},{loss}\n" for at, loss in enumerate(losses)))
    return path


def test_two_runs_that_fail_alike_are_not_green_and_show_their_nans(written, tmp_path, open_page):
    losses = [*np.linspace(5, 2, 75), *[math.nan] * 25]
    tab = open_page(written("compare", *(write_log(tmp_path / name, losses) for name in ("a.csv", "b.csv"))))
    assert tab.inner_text("#verdict.bad").count("failed: nonfinite at step 75") == 2
    assert hover_text(tab, ".line-chart", 0.9).splitlines()[1:] == ["a.csv: NaN or Inf", "b.csv: NaN or Inf"]


def test_the_readout_of_thinned_lines_has_each_run(written, tmp_path, open_page):
    logs = [
        write_log(tmp_path / f"{seed}.csv", noisy(np.linspace(5, 2, 30_000), seed=seed)) for seed in range(3)
    ]
    tab = open_page(written("compare", *logs))
    assert {hover_text(tab, ".line-chart", share).count(".csv: ") for share in (0.2, 0.4, 0.6, 0.8)} == {3}


def test_a_sparse_log_in_the_millions_fits_a_phone_and_reads_out_logged_steps(written, tmp_path, open_page):
    log = write_log(tmp_path / "log.csv", [*np.linspace(5, 2, 150), *[math.nan] * 51], every=100_000)
    tab = open_page(written("diagnose", log), **PHONE)
    tab.touchscreen.tap(*place(tab, ".line-chart", 0.9))
    assert re.fullmatch(r"step 18\d00000\nNaN or Inf", tab.inner_text("#readout"))
    assert len({button.bounding_box()["y"] for button in tab.locator("button").all()}) == 1
    assert tab.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("early", [(100,), (100, 200, 300, 400)])
def test_a_late_dump_does_not_colour_the_steps_long_before_it(open_page, early):
    tab = open_page(page_of([*map(steady, early), steady(19_000, dict.fromkeys(NAMES, math.nan))]))
    assert tab.locator("#heat path.nonfinite").evaluate("path => path.getBBox().x") > 950


def test_an_earlier_page_that_was_not_replaced_is_pointed_out(cli, written, tmp_path):
    before = written(*COMMANDS["spiked"])
    assert (
        "page.html is not about this run"
        in cli("diagnose", tmp_path / "lost.csv", "--html", tmp_path / "page.html").err
    )
    assert (tmp_path / "page.html").read_text() == before


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("trainer_state.json", b'{"log_history": [{"loss": 1'),
        ("metrics.csv", bytes(range(1, 200))),
        ("log.csv", b"\0" * 4096),
    ],
    ids=["cut JSON", "binary", "NUL bytes at the end"],
)
def test_a_damaged_log_is_named_and_the_page_is_not_green(open_page, written, tmp_path, name, data):
    (run := tmp_path / "run").mkdir()
    write_log(run / "log.csv", np.linspace(5, 2, 100))
    with open(run / name, "ab") as file:
        file.write(data)
    tab = open_page(written("diagnose", run))
    assert "The run is learning" in tab.inner_text("#verdict.unsure") and name in tab.inner_text("#notices")
