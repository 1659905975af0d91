"""Words for a run in which no cause was found."""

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
    course = (
        f"{moved} from {event.first_loss:.3g} to"
        if is_better
        else f"began at {event.first_loss:.3g}, and after its first values it {moved} to"
    )
    ending = run.logging.ending
    stopped = ending and f"It was stopped from outside. {ending.place} says: {ending.text}"
    return Words(joined([f"The {event.witness} {course} {final}.", _gradients(phrases), stopped]))


def _gradients(phrases: Phrases) -> str | None:
    if not (norm := phrases.run.norm):
        return None
    if skipped := int((~np.isfinite(norm.values)).sum()):
        return f"The gradients are finite at all but {counted(skipped, phrases.unit)}."
    return "The gradients are finite throughout."


def crash(phrases: Phrases, event: events.Crash) -> Words:
    return Words(
        f"The figures show no fault, but the job ended in an error after {phrases.step(event.step)}. "
        f"{event.place} says: {event.message}",
        "Read the log from there.",
    )


def doubt(phrases: Phrases, event: events.Doubt) -> Words:
    at, wait = phrases.step(event.step), "Diagnose it again when it has run for longer."
    before, after = event.before or 0, event.after or 0
    rise = f"from {before:.3g} to {after:.3g}"
    run, what = phrases.run, phrases.witness
    moved, needed = ("rose", "fallen") if what == "loss" else ("fell", "risen")
    columns = (
        run.logging.columns and f"The log's columns are {some_of(run.logging.columns, _LISTED_COLUMNS)}."
    )
    give_loss = "Give the run's log, or pass `loss=` to the recorder."
    if columns:
        give_loss = "If one of them is the loss, pass --column loss=NAME."
    elif run.checkpoints and not run.norm:
        give_loss = "Give the run's log. If files of gradients were taken for weights, pass --role gradients."
    return {
        "nothing": Words(
            joined(["There is no loss and no gradient to judge by.", columns or None]), give_loss
        ),
        "no_loss": Words(
            joined(
                [
                    "There is no loss to show whether the run is learning.",
                    _gradients(phrases),
                    columns or None,
                ]
            ),
            give_loss,
        ),
        "too_short": Words(f"The {what} went {rise}, in too few {phrases.unit}s to judge.", wait),
        "flat": Words(
            f"The {what} began at {before:.3g}, and its last values have a median of {after:.3g}: it has not "
            f"{needed} clearly. The record is too short or too noisy, or begins too late, to show that "
            "it never will.",
            "Compare an evaluation from the start with a recent one.",
        ),
        "unjoined": Words(
            "No fault shows in the gradients, but the log could not be matched with their steps.",
            "Diagnose the log by itself.",
        ),
        "rewards": Words(
            "No fault shows. This looks like reinforcement learning, whose loss does not "
            "show whether the run is learning.",
            "Log the reward, or name it with --column reward=NAME.",
        ),
        "rivals": Words(
            "No fault shows. Several optimizers have losses of their own, as in a GAN, and their "
            "sum does not show whether the run is learning.",
            "Look at samples, or at a metric.",
        ),
        "loss_ends": Words(
            f"The loss is missing after {at}, though the log goes on. Some writers leave a NaN empty.",
            "Look at what the run printed there. With pandas, save with na_rep='nan'.",
        ),
        "zero_loss": Words(
            f"The loss is exactly 0 from {at} on. That can be a hidden NaN, or batches with no labels.",
            "Look at the labels of those batches, and at the weights with `gradtool check`.",
        ),
        "late_nonfinite": Words(
            f"The record ends in NaN or Inf from {at}, too briefly to tell if it lasts.", wait
        ),
        "late_rise": Words(
            f"The {what} {moved} {rise}, from {at} on. It is too soon to tell whether it will come back.",
            wait,
        ),
        "norm_rise": Words(
            f"The median gradient norm rose {rise} at {at}, and stayed. That happens in sound runs too.",
            "Give the loss: it would settle this.",
        ),
        "new_cycle": Words(
            f"The {what} {moved} {rise} at {at}, where the learning rate began a new cycle, and is not back yet.",
            wait,
        ),
        "bad_checkpoint": Words(
            "The training figures show no fault, but the newest checkpoint is in a bad state."
        ),
        "young_attempt": Words(f"An attempt died, and the next has only just begun, at {at}.", wait),
        "guessing": Words(
            f"The loss stays near {after:.3g}, which is that of guessing among {before:.0f} classes.",
            "If that is the task, nothing is being learned. Check the learning rate, which may have ruined the "
            "model at once, and that the optimizer holds the model's parameters and is stepped.",
        ),
        "collapsed_norm": Words(
            f"The gradient norm fell {rise}, and the loss has stopped falling far from 0.",
            "If the model should do better, its units may have died: start again with a lower learning rate.",
        ),
        "unbounded": Words(
            f"The loss went {rise}, and is still falling, with no bound in sight.",
            "Check its sign, and that a loss which expects log-probabilities gets them.",
        ),
        "mild_rise": Words(
            f"The {what} {moved} {rise} after {at}, and stayed. A change of data or of the objective can do as much.",
            "Compare an evaluation from before that point with a recent one.",
        ),
    }[event.doubt]
