"""Where two logs' curves part."""

import numpy as np
import pytest

import gradtool

ROWS = 1000
STEPS = np.arange(1, ROWS + 1)


def curve(seed):
    return 2 + 6 / np.sqrt(STEPS) + np.random.default_rng(seed).normal(0, 0.03, ROWS)


def compared(folder, *runs):
    """Each run is its columns."""
    for name, columns in zip("ab", runs, strict=True):
        columns = {"step": STEPS} | columns
        rows = (",".join(map(str, row)) for row in zip(*columns.values(), strict=True))
        (folder / f"{name}.csv").write_text("\n".join([",".join(columns), *rows, ""]))
    return gradtool.compare(folder / "a.csv", folder / "b.csv")


@pytest.mark.parametrize("seed", range(10))
def test_noise_is_no_parting(tmp_path, seed):
    norms = np.random.default_rng(seed).lognormal(0, 0.3, (2, ROWS))
    other = {"loss": curve(seed + 100), "grad_norm": norms[1]}
    assert compared(tmp_path, {"loss": curve(seed), "grad_norm": norms[0]}, other).parting is None


def test_rounding_that_grows_is_no_parting(tmp_path):
    rounding = np.random.default_rng(1).normal(0, 1, ROWS) * np.minimum(1e-7 * 1.05**STEPS, 0.02)
    assert compared(tmp_path, {"loss": curve(0)}, {"loss": (curve(0) + rounding).round(4)}).parting is None


@pytest.mark.parametrize(
    ("change", "same_batches", "slack"),
    [
        (lambda since: 0.5 * (since >= 0), False, 2),
        (lambda since: 0.004 * np.maximum(since, 0), False, 15),
        (lambda since: 0.001 * np.maximum(since + 1, 0), True, 1),
        (lambda since: np.where(since >= 0, np.nan, 0), False, 0),
        (lambda since: np.where(since >= 0, curve(7) - curve(0), 0), True, 1),  # other batches from there on
    ],
)
@pytest.mark.parametrize("onset", [300, 900])
def test_the_step_at_which_the_losses_part(tmp_path, change, same_batches, slack, onset):
    other = curve(0 if same_batches else 1) + change(STEPS - onset)
    parting = compared(tmp_path, {"loss": curve(0)}, {"loss": other}).parting
    assert (parting.what, parting.name) == ("loss", "loss") and abs(parting.step - onset) <= slack


def test_a_factor_of_the_norm(tmp_path):
    norm = np.random.default_rng(0).lognormal(0, 0.3, ROWS)
    runs = ({"loss": curve(0), "grad_norm": norm * factor} for factor in (1, 8))
    assert compared(tmp_path, *runs).parting[:4] == (1, "gradient", "grad_norm", pytest.approx(8))


def test_rates_part_at_once_but_not_by_their_digits(tmp_path):
    rate = 3e-4 * np.cos(STEPS / ROWS)
    printed = [f"{value:.2e}" for value in rate]
    assert (
        compared(tmp_path, {"loss": curve(0), "lr": rate}, {"loss": curve(1), "lr": printed}).parting is None
    )
    stuck = np.where(STEPS < 400, rate, rate[398])
    parting = compared(tmp_path, {"loss": curve(0), "lr": rate}, {"loss": curve(1), "lr": stuck}).parting
    assert parting[:3] == (400, "update", "lr")


@pytest.mark.parametrize("every", [2, 7, 50])
def test_other_logging_intervals(tmp_path, every):
    whole = {"step": STEPS, "loss": curve(0), "lr": 1e-3 / STEPS}
    runs = ({name: column[gap - 1 :: gap] for name, column in whole.items()} for gap in (5, every))
    assert compared(tmp_path, *runs).parting is None


@pytest.mark.parametrize("decay", [0.9, 0.98])
def test_the_noise_of_a_smoothed_loss_is_no_parting(tmp_path, decay):
    def smoothed(seed):
        return np.convolve(curve(seed) - 2, (1 - decay) * decay ** np.arange(ROWS))[:ROWS] * 5 + 2

    partings = [
        compared(tmp_path, {"loss": smoothed(at)}, {"loss": smoothed(at + 50)}).parting for at in range(20)
    ]
    assert partings == [None] * 20
    parting = compared(tmp_path, {"loss": smoothed(0)}, {"loss": smoothed(1) + (STEPS >= 600)}).parting
    assert abs(parting.step - 600) < 20


def test_a_wide_gap_that_closes_is_a_parting(tmp_path):
    parting = compared(
        tmp_path, {"loss": curve(0)}, {"loss": curve(1) + 3 * (abs(STEPS - 500) <= 100)}
    ).parting
    assert abs(parting.step - 400) <= 2


def test_a_rate_with_fixed_decimals_and_steps_from_0(tmp_path):
    whole = {"loss": curve(0), "lr": 3e-4 * np.cos(1.5 * STEPS / ROWS)}
    assert compared(tmp_path, whole, whole | {"lr": [f"{rate:.6f}" for rate in whole["lr"]]}).parting is None
    assert compared(tmp_path, whole, whole | {"step": STEPS - 1}).parting is None


def test_logs_with_no_common_step(tmp_path, cli):
    with pytest.warns(UserWarning, match="common step"):
        comparison = compared(tmp_path, {"loss": curve(0)}, {"step": STEPS + ROWS, "loss": curve(0)})
    assert len(comparison.runs) == 2 and "cannot be compared" in comparison.message
    assert "common step" in cli.error("compare", tmp_path / "a.csv", tmp_path / "b.csv")
