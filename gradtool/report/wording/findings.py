"""Messages for findings, which do not change the verdict."""

from __future__ import annotations

from gradtool.diagnosis import events
from gradtool.layers.grouping import is_in_an_expert
from gradtool.layers.parts import is_position_embedding
from gradtool.names import counted, some_of
from gradtool.report.wording.phrases import Phrases, Words, joined, spelled, times

_DEAD_STATES = {"zero": "was all zero", "stale": "did not change", "missing": "was missing"}


def loss_rise(phrases: Phrases, event: events.LossRise) -> Words:
    moved = "rose" if event.witness == "loss" else "fell"
    return Words(
        f"From {phrases.step(event.step)} on, the rolling median of the {event.witness} {moved} "
        f"from {event.before:.3g} to {event.peak:.3g}. It ends at {event.final:.3g}.",
        "Check the learning rate at that point. A lower one may give a better result.",
    )


def row_spike(phrases: Phrases, event: events.RowSpike) -> Words:
    rows = event.rows or ()
    sentence = (
        f"At step {event.step}, row{'s' * (len(rows) > 1)} {some_of(rows)} of {event.tensor} held "
        f"{event.share:.0%} of its squared gradient norm, and reached {times(event.factor)} the tensor's usual norm."
    )
    advice = "Each row is one output unit or class. Inspect that step's batch for what drives it."
    if is_position_embedding(event.tensor or ""):
        advice = "These rows are sequence positions. Inspect that step's batch at those positions."
    elif event.is_table:
        advice = "The rows of an embedding are token ids. Decode them, and search that step's batch for them."
    return Words(joined([sentence, phrases.other_occurrences(event)]), advice)


def scaler_overflow(phrases: Phrases, event: events.ScalerOverflow) -> Words:
    when = phrases.span(event.step, event.last_step)
    if event.count > 1:
        when = f"at {counted(event.count, phrases.unit)} {when}"
    outcome = (
        "Later steps are finite, so those updates were skipped."
        if event.recovered
        else "The record ends there."
    )
    return Words(
        f"The gradients were nonfinite {when}, as when a loss scale is too high for fp16. {outcome}",
        "A loss scaler skips such steps by design. Nothing needs fixing unless the scale keeps falling.",
    )


def nan_loss(phrases: Phrases, event: events.NanLoss) -> Words:
    zero = " with gradients of 0" * event.zero_gradients
    sentence = (
        f"The loss was {spelled(event.loss)} at {phrases.step(event.step)}{zero}, and training continued."
    )
    advice = (
        f"Inspect {phrases.batches(event.step, phrases.run.loss)}"
        + ": its labels may all be ignored" * event.zero_gradients
    )
    return Words(
        joined([sentence, phrases.bad_loss_ranks(event.step), phrases.other_occurrences(event)]), f"{advice}."
    )


def dead(phrases: Phrases, event: events.Dead) -> Words:
    advice = (
        "Unless it is frozen on purpose, look for a detach(), a mask or dead units after that layer. "
        "Check too that the optimizer and zero_grad() include it."
    )
    if event.state != "stale" and all(is_in_an_expert(name or "") for name in (event.tensor, *event.others)):
        advice = (
            "The router may send this expert no tokens. Check the token counts and the load-balancing loss."
        )
    return Words(_idle(phrases, event, _DEAD_STATES[event.state]), advice)


def vanishing(phrases: Phrases, event: events.Vanishing) -> Words:
    state = f"had a mean magnitude of {event.magnitude:.1e} (the largest is {event.strongest:.1e})"
    return Words(
        _idle(phrases, event, state), "Look for saturated activations or very small weights after that layer."
    )


def _idle(phrases: Phrases, event: events.Dead | events.Vanishing, state: str) -> str:
    others = f" The same holds for {some_of(event.others, 2)}." if event.others else ""
    source = ", by the checkpoints' Adam moments (a mean after clipping)" * event.is_mean
    return (
        f"The gradient of {event.tensor} {state} {phrases.span(event.step, event.last_step)}{source}.{others}"
    )


def bad_rank(phrases: Phrases, event: events.BadRank) -> Words:
    sentence = f"At step {event.step} rank {event.rank} has nonfinite gradients, and other ranks do not."
    if event.factor is not None:
        sentence = f"At step {event.step} rank {event.rank} had {times(event.factor)} the median rank's gradient norm."
    others = f"It also happened on rank {some_of(event.other_ranks)}." if event.other_ranks else None
    return Words(
        joined([sentence, phrases.other_occurrences(event), others]),
        "Check that rank's data. If the fault follows the device when you reassign ranks, suspect the hardware.",
    )


def bad_state(phrases: Phrases, event: events.BadState) -> Words:
    tensors = counted(event.spoiled_tensors, "tensor")
    if event.part == "underflowed":
        return Words(
            f"In {event.checkpoint}, Adam's second moment underflowed to 0 in {tensors}, such as {event.tensor}. "
            "A run that resumes from this checkpoint will spike.",
            "Keep and save the optimizer's state in float32 or bfloat16, not float16.",
        )
    what, effect = {
        "weights": ("weights", ""),
        "buffers": ("buffers", " This may not affect training, but it breaks evaluation."),
        "optimizer": ("optimizer's state", " An Inf there freezes its weight, and a NaN makes it NaN."),
    }[event.part]
    return Words(
        f"{event.checkpoint} holds NaN or Inf in {tensors} of the {what}, such as {event.tensor}.{effect}",
        "Run `gradtool check` on that checkpoint to list them.",
    )


def abandoned(phrases: Phrases, event: events.Abandoned) -> Words:
    others = f" {counted(event.count - 1, 'earlier attempt')} failed too." if event.count > 1 else ""
    return Words(
        f"Attempt {event.attempt} failed ({event.verdict} at {phrases.step(event.step)}) and ended at "
        f"{phrases.step(event.last_step)}. The next attempt began at {phrases.unit} {event.resumed_at}.{others}",
        "This attempt has not reached that point yet. Unless you fixed the cause, it may fail there too."
        if phrases.run.axis[-1] < (event.step or 0)
        else None,
    )


def jump_at_restart(phrases: Phrases, event: events.JumpAtRestart) -> Words:
    pairs = {
        "loss": (event.loss_before, event.loss_after),
        "learning rate": (event.lr_before, event.lr_after),
    }
    jumps = (
        f"the {name} went from {before:.3g} to {after:.3g}"
        for name, (before, after) in pairs.items()
        if before is not None and after is not None
    )
    return Words(
        f"When the run resumed at {phrases.step(event.step)}, {' and '.join(jumps)}.",
        "Unless that is intended, check that the resume restores the weights, the optimizer, the scheduler and the "
        "data loader's position.",
    )
