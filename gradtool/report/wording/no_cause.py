"""Messages for the verdicts `healthy` and `inconclusive`."""

from __future__ import annotations

import numpy as np

from gradtool.diagnosis import events
from gradtool.names import counted, some_of
from gradtool.report.wording.phrases import Phrases, Words, joined

_LISTED_COLUMNS = 20


def healthy(phrases: Phrases, event: events.Healthy) -> Words:
    run, moved = phrases.run, "fell" if event.witness == "loss" else "rose"
    final = f"{event.final_loss:.3g}"
    if event.final_rows > 1:
        final = f"a median of {final} over its last {event.final_rows} values"
    is_better = (event.final_loss < event.first_loss) == (event.witness == "loss")
    change = (
        f"{moved} from {event.first_loss:.3g} to"
        if is_better
        else f"began at {event.first_loss:.3g}, got worse at first, and then {moved} to"
    )
    ending = run.logging.ending
    stopped = ending and f"The job was stopped from outside. {ending.place} says: {ending.text}"
    return Words(joined([f"The {event.witness} {change} {final}.", _gradients(phrases), stopped]))


def _gradients(phrases: Phrases) -> str | None:
    if not (norm := phrases.run.norm):
        return None
    if skipped := int((~np.isfinite(norm.values)).sum()):
        return f"The gradients are finite except at {counted(skipped, phrases.unit)}."
    return "The gradients are finite throughout."


def crash(phrases: Phrases, event: events.Crash) -> Words:
    return Words(
        f"The logged values show no fault, but the job ended in an error after {phrases.step(event.step)}. "
        f"{event.place} says: {event.message}",
        "Read the log around that line.",
    )


def doubt(phrases: Phrases, event: events.Doubt) -> Words:
    at, wait = phrases.step(event.step), "Diagnose the run again after more steps."
    before, after = event.before or 0, event.after or 0
    rise = f"from {before:.3g} to {after:.3g}"
    run, what = phrases.run, phrases.progress_signal
    moved, needed = ("rose", "fallen") if what == "loss" else ("fell", "risen")
    columns = (
        run.logging.columns and f"The log's columns are {some_of(run.logging.columns, _LISTED_COLUMNS)}."
    )
    give_loss = "Pass the run's log too, or give `loss=` to the recorder."
    if columns:
        give_loss = "If one of them is the loss, pass --column loss=NAME."
    elif run.checkpoints and not run.norm:
        give_loss = (
            "Pass the run's log too. If these files hold gradients and not weights, pass --role gradients."
        )
    return {
        "nothing": Words(joined(["The record has no loss and no gradients.", columns or None]), give_loss),
        "no_loss": Words(
            joined(
                [
                    "The record has no loss, so it cannot show whether the run is learning.",
                    _gradients(phrases),
                    columns or None,
                ]
            ),
            give_loss,
        ),
        "too_short": Words(f"The {what} went {rise}, but there are too few {phrases.unit}s to judge.", wait),
        "flat": Words(
            f"The {what} began at {before:.3g}, and its final median is {after:.3g}, so it has not clearly "
            f"{needed}. The record is too short, too noisy or starts too late to call the run stalled.",
            "Compare an evaluation from the start of training with a recent one.",
        ),
        "unjoined": Words(
            "The gradients show no fault, but the log's rows could not be matched to their steps.",
            "Diagnose the log by itself.",
        ),
        "rewards": Words(
            "No fault was found. This looks like reinforcement learning, where only the reward shows "
            "whether the run is learning.",
            "Log the reward, or name it with --column reward=NAME.",
        ),
        "rivals": Words(
            "No fault was found. Several optimizers each have a loss, as in a GAN, and the sum of "
            "those does not show whether the run is learning.",
            "Judge the model by its samples, or by an evaluation metric.",
        ),
        "loss_ends": Words(
            f"The loss is missing after {at}, though the log goes on. Some loggers write NaN as an empty cell.",
            "Check what the run printed at that point. With pandas, save with na_rep='nan'.",
        ),
        "zero_loss": Words(
            f"The loss is exactly 0 from {at} on. That may be a NaN logged as 0, or batches with no labels.",
            "Check the labels of those batches, and run `gradtool check` on the weights.",
        ),
        "late_nonfinite": Words(
            f"The record has NaN or Inf from {at} on, but ends too soon to show whether that lasts.", wait
        ),
        "late_rise": Words(
            f"The {what} {moved} {rise}, starting at {at}. It is too soon to tell whether it will recover.",
            wait,
        ),
        "norm_rise": Words(
            f"The median gradient norm rose {rise} at {at}, and stayed high. That happens in healthy runs too.",
            "Pass a log with the loss, which would show whether the run diverged.",
        ),
        "new_cycle": Words(
            f"The {what} {moved} {rise} at {at}, where the learning rate began a new cycle, and has not recovered yet.",
            wait,
        ),
        "bad_checkpoint": Words(
            "The logged values show no fault, but the newest checkpoint holds NaN, Inf or implausible values."
        ),
        "young_attempt": Words(
            f"An earlier attempt failed, and the latest has only just begun, at {at}.", wait
        ),
        "guessing": Words(
            f"The loss stays near {after:.3g}, which is chance level for {before:.0f} classes.",
            "If your task has that many classes, the model is not learning. Check that the learning rate is not "
            "too high, and that the optimizer holds the model's parameters and is stepped.",
        ),
        "collapsed_norm": Words(
            f"The gradient norm fell {rise}, and the loss has levelled off far above 0.",
            "If the model should do better, its units may have died: start again with a lower learning rate.",
        ),
        "unbounded": Words(
            f"The loss went {rise}, and keeps falling without bound.",
            "Check the loss's sign, and that a loss such as NLLLoss is given log-probabilities.",
        ),
        "mild_rise": Words(
            f"The {what} {moved} {rise} after {at}, and has not come back. A change of data can do that too.",
            "Compare an evaluation from before that point with a recent one.",
        ),
    }[event.doubt]
