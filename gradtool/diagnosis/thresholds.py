"""The thresholds of the diagnosis. `--set NAME=VALUE` changes one."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from gradtool.errors import UsageError
from gradtool.runs import spikes

# Common numbers of classes. Guessing among n classes gives a cross-entropy of log(n).
CLASSES = (2, 10, 100, 1000)
# One NaN reaches at most this share of the gradient of the layer where it starts, and most of each earlier layer's.
ORIGIN_SHARE = 0.25


@dataclass(frozen=True)
class Thresholds:
    """The numbers that the rules compare against. A row is one logged step, however far from the previous one.

    Each comment says what the number is, which docs/make_reference.py publishes, and after a semicolon why.
    """

    # fmt: off
    # Baselines and noise
    window: int = spikes.WINDOW  # rows in a baseline; enough for a median, few enough to follow a trend
    min_history: int = spikes.LEAST_HISTORY  # fewest rows for a baseline or trend
    lasting_steps: int = 5  # rows that a change must last; hard batches seldom come in longer streaks
    noise_sigmas: float = 4.0  # standard errors for a significant rise; a long run passes 3 by chance
    most_noise: float = 2.0  # cap on the log loss's estimated noise; the most seen in a healthy run
    short_noise: float = 0.3  # cap on that noise in very short runs; there a blow-up would pass for noise
    level_share: float = 0.1  # share of rows in the rolling median
    level_rows: int = 50  # most rows in the rolling median; neighbouring losses are correlated

    # Divergence
    loss_factor: float = 1.5  # final loss over best loss; a change of data can raise it by less
    lost_share: float = 0.35  # share of log-scale progress lost; a loss near 0 can triple and lose less
    runaway_factor: float = 30.0  # rise that shows a blow-up; a healthy run's norm can rise twentyfold
    creep_factor: float = 1e4  # norm rise that counts however slow
    all_progress_share: float = 0.9  # lost progress that replaces `loss_factor`; a classifier's loss rises little
    onset_share: float = 0.25  # onset's height within a rise's first third
    lr_factor: float = 5.0  # learning rate over its earlier maximum; warm-ups and restarts raise it by less
    zeros_rise: float = 0.1  # added share of zero gradients, showing dead units

    # Learning
    learning_sigmas: float = 2.5  # standard errors for a significant fall; few falls are tested, so fewer do
    least_fall: float = 0.02  # smallest relative fall that counts; fitting a bias alone gives as much
    unrecovered_share: float = 0.15  # part of a jump over the first loss that remains; less may be noise
    flat_share: float = 0.03  # fall that a flat loss must rule out
    flat_steps: int = 500  # steps before a flat loss is stalled; a warm-up can take hundreds
    flat_epochs: int = 10  # epochs before a flat loss is stalled, in a log by epochs
    guessing_margin: float = 0.05  # relative margin around log(classes); uneven classes lower the chance level
    converged_share: float = 0.02  # converged loss over first loss; from there a loss or gradient can round to 0
    unconverged_loss: float = 0.4  # loss that should still give gradients
    rounded_loss: float = 2e-3  # loss that a log may round to 0; logs seldom have over four decimals
    cancelled_loss: float = 2.0**-22  # float32 residue of cancelling terms; GRPO's loss starts there
    collapse_factor: float = 1e4  # norm fall that suggests dead units
    unbounded_factor: float = 100.0  # negative loss over its start's magnitude; a log-likelihood stays within it
    equal_rewards_share: float = 0.99  # share of groups with equal rewards; they give no gradient

    # fp16
    overflow_margin: float = 8.0  # fp16's limit over an overflowing layer's gradient; activations' are larger
    doubled_factor: float = 1.6  # gradient rise that shows a doubled scale; 2, less the noise between batches
    frequent_overflows: int = 3  # overflows that establish the highest usable scale
    clipped_tolerance: float = 1e-4  # relative difference between clipped norms
    unused_share: float = 0.25  # all-zero tensors per nonfinite one that suggest clipping; fewer are just unused

    # Findings
    spike_factor: float = spikes.FACTOR  # spike over its baseline; ordinary batches seldom differ by as much
    spike_chance: float = 0.05  # chance that noise alone gives a spike
    row_factor: float = 2.0  # tensor row over its recent maximum
    row_tensor_factor: float = 1.25  # spiking rows over the tensor's recent maximum
    row_share: float = 0.125  # largest share of a tensor's rows in a row spike; more are a spike of the whole tensor
    most_rows: int = 16  # most tensor rows in a row spike
    row_checks: int = 12  # suspected row spikes to check; it bounds the time on a long run
    row_history: int = 10  # earlier dumps read for each suspected row spike
    rank_factor: float = 3.0  # one rank's norm over the median rank's; as for a spike
    vanishing_magnitude: float = 1e-7  # mean magnitude of a vanishing gradient; Adam's epsilon damps such updates
    vanishing_ratio: float = 1e-4  # vanishing gradient over the largest weight's; healthy layers differ by less
    negligible_ratio: float = 1e-6  # ratio that is vanishing at any magnitude; a loss scale may inflate those
    restart_lr_share: float = 0.1  # relative learning rate change at a resume; less may be the log's rounding
    stalled_steps: int = 3  # rows that show a stuck value; a tensor can miss a gradient or two by chance

    # Causes of spikes
    blame_steps: int = 10  # earlier steps searched for a cause; spikes follow a stale second moment by 1 to 8
    blame_lr_factor: float = 2.0  # learning rate over the previous row's; a warm-up does this only at its start
    moment_ratio: float = 2.3  # RMS of gradient / sqrt(stale second moment); from StableAdamW, arXiv 2304.13013
    update_factor: float = 1.5  # enlarged update over its baseline
    data_factor: float = 2.0  # smallest norm spike blamed on data
    sample_factor: float = 4.0  # outlier sample's share over the median share
    sample_share: float = 0.75  # outliers' share that explains any spike
    sample_spread: float = 10.0  # largest share over the smallest one named

    # Early warnings
    logit_readings: int = 2  # consecutive high readings; a single batch can have large logits
    attention_logit: float = 100.0  # large attention logit; MuonClip caps them there
    attention_factor: float = 4.0  # attention logit over its initial value
    logsumexp_above: float = 50.0  # high log-sum-exp; a confident classifier reaches half of it
    logsumexp_below: float = 20.0  # low log-sum-exp, negated; only a shift of all logits gets there
    logsumexp_factor: float = 3.0  # log-sum-exp over its initial value, in magnitude
    update_ratio: float = 0.05  # update's norm over the matrix's
    update_steps: int = 50  # first steps that `large_update` ignores; a matrix grown from 0 changes by 2 / steps
    # fmt: on

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not 0 < value < math.inf:
                raise UsageError(f"the threshold {field.name} must be positive and finite, not {value}")

    @property
    def large_rise(self) -> float:
        """The rise of the loss that counts as large: the logarithm of `loss_factor`."""
        return math.log(self.loss_factor)


def thresholds_from(assignments: Iterable[str]) -> Thresholds:
    """Parses assignments such as `window=50`. Other thresholds keep their defaults."""
    defaults = {field.name: field.default for field in fields(Thresholds)}
    changed: dict[str, Any] = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        name = name.replace("-", "_")
        if name not in defaults:
            raise UsageError(f"--set: there is no threshold '{name}'; there are {', '.join(defaults)}")
        kind = int if isinstance(defaults[name], int) else float
        try:
            changed[name] = kind(text)
        except ValueError:
            changed[name] = 0
        if not changed[name] > 0:
            raise UsageError(
                f"--set: {name} must be a {'whole ' if kind is int else ''}number above 0, not '{text}'"
            )
    return Thresholds(**changed)
