"""Words for NaN, Inf and stalls."""

from __future__ import annotations

import math

from gradtool.diagnosis import events
from gradtool.names import counted
from gradtool.report.wording.phrases import Phrases, Words, joined, spelled


def nan_backward(phrases: Phrases, event: events.NanBackward) -> Words:
    counts = f"{event.nan:,} NaN and {event.inf:,} Inf"
    spread = f"At step {event.step} only {event.tensor} is nonfinite, with {counts}."
    if event.spoiled_tensors > 1:
        spread = (
            f"At step {event.step}, {event.spoiled_tensors:,} of {event.tensors:,} tensors are nonfinite. "
            f"The backward pass reached {event.tensor} first, which holds {counts}."
        )
    wiped = "All other entries are 0, as after clipping by an infinite norm." * event.wiped
    advice = (
        "Look at that layer and the operations just after it: "
        f"{'a root, logarithm or division at 0' if event.nan else 'an overflow or a division by 0'} is the usual cause."
    )
    if event.may_be_overflow:
        advice += " If the run has a loss scaler, give its scale: this may be a harmless overflow."
    return Words(
        joined([spread, wiped, phrases.gap(event), phrases.outlived(event)]),
        joined([advice, phrases.record_it()]),
    )


def nan_forward(phrases: Phrases, event: events.NanForward) -> Words:
    sign = f"The loss is {spelled(event.loss)} at {phrases.step(event.step)}"
    advice = "Check that step's batch and the update before it."
    if event.loss is None:
        sign = f"At step {event.step} every tensor is nonfinite, the output layer too, but not every entry"
    elif event.finite_gradients:
        sign += " and after" * bool(event.step < phrases.run.axis[-1]) + ", while the gradients are finite"
        advice = "Look at the labels: a mean over a batch whose labels are all ignored is 0 / 0."
    elif phrases.run.precision.has_scaler:
        advice += " Activations can pass fp16's limit of 65,504, which no loss scale helps; bf16 does."
    evidence = f"{sign}: the forward pass went wrong. Gradients cannot show in which layer."
    ranks = phrases.bad_loss_ranks(event.step)
    return Words(
        joined([evidence, ranks, phrases.gap(event), phrases.outlived(event)]),
        joined([advice, phrases.record_it()]),
    )


def nan_everywhere(phrases: Phrases, event: events.NanEverywhere) -> Words:
    if event.loss is None:
        cause = "Clipping by a NaN norm does that, and so can a NaN in the forward pass or in the weights."
    elif math.isfinite(event.loss):
        cause = f"The loss is finite ({event.loss:.4g}), so it began in backward, and clipping probably spread it."
    else:
        cause = f"The loss is {spelled(event.loss)} too, so the weights or the forward pass were already bad."
    evidence = f"Every gradient entry is nonfinite at step {event.step}. {cause} The origin is lost."
    advice = (
        phrases.record_it() or "Record every step and its loss right after backward, before any clipping."
    )
    return Words(joined([evidence, phrases.gap(event), phrases.outlived(event)]), advice)


def nan_update(phrases: Phrases, event: events.NanUpdate) -> Words:
    tensors = counted(event.spoiled_tensors, "tensor")
    holds = f"{event.checkpoint} holds NaN or Inf in {tensors}, such as {event.first_tensor}"
    if isinstance(event, events.NonfiniteState):
        since = "" if event.step_before is None else f" The checkpoint at {event.step_before} does not."
        return Words(
            f"{holds}.{since} Nothing on record shows how they got there.",
            _fp16_state(phrases) or phrases.record_it(),
        )
    return Words(
        f"The gradients of step {event.step} were finite, but {holds}: the optimizer's step spoiled them.",
        "Look at the optimizer's state and its epsilon, which must be above 0 in the weights' own type.",
    )


def nonfinite(phrases: Phrases, event: events.Nonfinite) -> Words:
    signs = []
    if event.norm_step is not None:
        signs.append(
            (
                event.norm_step,
                f"The gradient norm is NaN or Inf {phrases.span(event.norm_step, event.last_step)}.",
            )
        )
    if event.loss_step is not None:
        value, note = (
            ("0", ", which is how the Trainer logs a NaN") if event.loss_is_zero else ("NaN or Inf", "")
        )
        signs.append(
            (
                event.loss_step,
                f"The loss is {value} {phrases.span(event.loss_step, event.last_step)}{note}.",
            )
        )
    sentences = [sentence for _, sentence in sorted(signs)]
    if event.step_before is not None:
        sentences.append("No divergence shows before it.")
    advice = _suspects(phrases, event)
    if phrases.run.precision.has_scaler:
        advice += " Activations can pass fp16's limit of 65,504; bf16 has no such limit."
    evidence = joined(
        [*sentences, "The record cannot tell the forward pass from the backward.", phrases.gap(event)]
    )
    return Words(evidence, joined([advice, phrases.record_it()]))


def reported_nan(phrases: Phrases, event: events.ReportedNan) -> Words:
    evidence = f"The job gave up after {phrases.step(event.step_before)}. {event.place} says: {event.message}"
    return Words(evidence, joined([_suspects(phrases, event), phrases.record_it()]))


def _fp16_state(phrases: Phrases) -> str | None:
    if not any(checkpoint.has_fp16_moments for checkpoint in phrases.run.checkpoints[:1]):
        return None
    return "Adam's state is in fp16, where its default epsilon is 0. Use float32 weights under autocast, or bf16."


def _suspects(phrases: Phrases, cause: events.Cause) -> str:
    if advice := _fp16_state(phrases):
        return advice
    if phrases.after_resume(cause.step) == cause.step:
        return "Look at the checkpoint that it resumed from, with `gradtool check`."
    if cause.step_before is None and not phrases.begins_at_the_start:
        return "Give the earlier part of the log, or look at the checkpoint that it resumed from with `gradtool check`."
    if cause.step_before is None:
        return "Look at the first batches, the initial weights and the learning rate."
    if cause.step - cause.step_before == 1 and phrases.unit == "step":
        return f"Look at the batches of steps {cause.step_before} and {cause.step}."
    return f"Look at the batches between {phrases.unit}s {cause.step_before} and {cause.step}."


def never_learned(phrases: Phrases, event: events.NeverLearned) -> Words:
    guessing = f" That is the loss of guessing among {event.classes} classes." if event.classes else ""
    return Words(
        f"The loss did not fall {phrases.span(event.step, event.last_step)}: it began at {event.first_loss:.3g}, and "
        f"its last values have a median of {event.final_loss:.3g}.{guessing}",
        "Check that the optimizer holds the model's parameters and is stepped, and that the labels fit the inputs. "
        "The learning rate may be too low, or so high that it ruined the model at once.",
    )


def stalled(phrases: Phrases, event: events.Stalled) -> Words:
    span = phrases.span(event.step, event.last_step)
    scale = "" if event.final_scale is None else f" The loss scale ends at {event.final_scale:g}."
    return {
        "rewards": Words(
            f"Every group's rewards are equal {span}, so every advantage is 0 and nothing is learned.",
            "Check that the reward tells the answers apart: the prompts may be too hard or too easy, or the "
            "temperature too low.",
        ),
        "lr": Words(
            f"The learning rate is 0 {span}, so the weights do not change.",
            "Check the schedule: its total number of steps, and that it is stepped once for each update.",
        ),
        "grad_norm": Words(
            f"Every gradient is 0 {span}, so nothing is learned.",
            "Look for a detach, a mask or labels that are all ignored, and for units that have all died.",
        ),
        "matrices": Words(
            f"The gradient of every weight matrix is 0 {span}, so only biases are trained.",
            "The units have probably all died: start again with a lower learning rate. Else look for a detach.",
        ),
        "scaler": Words(
            f"The gradients overflow at every step {span}, so the scaler skips every update.{scale}",
            "An overflow that no lower scale cures is a fault in backward, or needs bf16 in place of fp16.",
        ),
    }[event.reason]
