"""Messages for the verdicts about NaN, Inf and stalls."""

from __future__ import annotations

import math

from gradtool.diagnosis import events
from gradtool.names import counted
from gradtool.report.wording.phrases import Phrases, Words, joined, spelled

_FP16_RANGE = (
    " Activations may have passed fp16's limit of 65,504. A loss scaler cannot prevent that; bf16 can."
)


def nan_backward(phrases: Phrases, event: events.NanBackward) -> Words:
    counts = f"{event.nan:,} NaN and {event.inf:,} Inf"
    spread = f"At step {event.step}, only the gradient of {event.tensor} is nonfinite, with {counts}."
    if event.spoiled_tensors > 1:
        spread = (
            f"At step {event.step}, {event.spoiled_tensors:,} of {event.tensors:,} gradients are nonfinite. "
            f"The first of them in the backward pass is {event.tensor}, with {counts}."
        )
    wiped = "All other entries are 0, as after clipping by an infinite norm." * event.wiped
    advice = (
        "Check that layer and the operations just after it. The usual cause is "
        f"{'a sqrt, log or division at 0' if event.nan else 'an overflow or a division by 0'}."
    )
    if event.may_be_overflow:
        advice += " Under a loss scaler this may be a harmless fp16 overflow: pass a log of the loss scale to find out."
    return Words(
        joined([spread, wiped, phrases.gap(event), phrases.recovery(event)]),
        joined([advice, phrases.record_it()]),
    )


def nan_forward(phrases: Phrases, event: events.NanForward) -> Words:
    sign = f"The loss is {spelled(event.loss)} at {phrases.step(event.step)}"
    advice = "Check that step's batch, and the previous step's update."
    if event.loss is None:
        sign = f"At step {event.step} every gradient, even the output layer's, is partly nonfinite"
    elif event.finite_gradients:
        sign += " and after" * bool(event.step < phrases.run.axis[-1]) + ", while the gradients are finite"
        advice = "Check the labels. If all labels in a batch are ignored, the mean loss is 0 / 0."
    elif phrases.run.precision.has_scaler:
        advice += _FP16_RANGE
    evidence = f"{sign}, so the fault is in the forward pass. Gradients cannot show the layer."
    ranks = phrases.bad_loss_ranks(event.step)
    return Words(
        joined([evidence, ranks, phrases.gap(event), phrases.recovery(event)]),
        joined([advice, phrases.record_it()]),
    )


def nan_everywhere(phrases: Phrases, event: events.NanEverywhere) -> Words:
    if event.loss is None:
        cause = "Clipping by a NaN norm causes this, as can a NaN in the forward pass or in the weights."
    elif math.isfinite(event.loss):
        cause = f"The loss is finite ({event.loss:.4g}), so the NaN began in the backward pass."
        cause += " Clipping probably spread it."
    else:
        cause = f"The loss is {spelled(event.loss)} too, so the weights or the forward pass were already nonfinite."
    evidence = f"Every gradient entry is nonfinite at step {event.step}, so the origin is unknown. {cause}"
    advice = (
        phrases.record_it() or "Record each step, with its loss, right after backward() and before clipping."
    )
    return Words(joined([evidence, phrases.gap(event), phrases.recovery(event)]), advice)


def nan_update(phrases: Phrases, event: events.NanUpdate) -> Words:
    tensors = counted(event.spoiled_tensors, "tensor")
    holds = f"{event.checkpoint} holds NaN or Inf in {tensors}, such as {event.first_tensor}"
    if isinstance(event, events.NonfiniteState):
        since = "" if event.step_before is None else f" The checkpoint of step {event.step_before} is finite."
        return Words(
            f"{holds}.{since} The record does not show the cause.",
            _fp16_state(phrases) or phrases.record_it(),
        )
    return Words(
        f"The gradients of step {event.step} were finite, but {holds}. So the optimizer step caused it.",
        "Check the optimizer's state, and that its eps does not round to 0 in the weights' dtype.",
    )


def nonfinite(phrases: Phrases, event: events.Nonfinite) -> Words:

    signs = []
    if (step := event.norm_step) is not None:
        signs.append((step, f"The gradient norm is NaN or Inf {phrases.span(step, event.last_step)}."))
    if (step := event.loss_step) is not None:
        span = phrases.span(step, event.last_step)
        value = (
            f"0 {span}, which is how the Trainer logs a NaN" if event.loss_is_zero else f"NaN or Inf {span}"
        )
        signs.append((step, f"The loss is {value}."))
    sentences = [sentence for _, sentence in sorted(signs)]
    if event.step_before is not None:
        sentences.append("There is no sign of a divergence before that.")
    advice = _suspects(phrases, event)
    if phrases.run.precision.has_scaler:
        advice += _FP16_RANGE
    evidence = joined(
        [
            *sentences,
            "The record does not show whether the forward or backward pass failed.",
            phrases.gap(event),
        ]
    )
    return Words(evidence, joined([advice, phrases.record_it()]))


def reported_nan(phrases: Phrases, event: events.ReportedNan) -> Words:
    evidence = f"The job stopped at a NaN or Inf after {phrases.step(event.step_before)}."
    evidence += f" {event.place} says: {event.message}"
    return Words(evidence, joined([_suspects(phrases, event), phrases.record_it()]))


def _fp16_state(phrases: Phrases) -> str | None:
    if not any(checkpoint.has_fp16_moments for checkpoint in phrases.run.checkpoints[:1]):
        return None
    return "Adam's state is in fp16, where its default eps rounds to 0. Use float32 weights under autocast, or bf16."


def _suspects(phrases: Phrases, cause: events.Cause) -> str:
    """Says where to look for the cause of a NaN whose origin is unknown."""
    if advice := _fp16_state(phrases):
        return advice
    if phrases.after_resume(cause.step) == cause.step:
        return "Run `gradtool check` on the checkpoint that the run resumed from."
    if cause.step_before is None and not phrases.begins_at_the_start:
        return (
            "Pass the earlier part of the log too, or run `gradtool check` on the checkpoint it resumed from."
        )
    if cause.step_before is None:
        return "Check the first batches, the initial weights and the learning rate."
    if cause.step - cause.step_before == 1 and phrases.unit == "step":
        return f"Check the batches of steps {cause.step_before} and {cause.step}."
    return f"Check the batches between {phrases.unit}s {cause.step_before} and {cause.step}."


def never_learned(phrases: Phrases, event: events.NeverLearned) -> Words:
    guessing = f" That is chance level for {event.classes} classes." if event.classes else ""
    return Words(
        f"The loss did not fall {phrases.span(event.step, event.last_step)}: it began at {event.first_loss:.3g}, and "
        f"its final median is {event.final_loss:.3g}.{guessing}",
        "Check that the optimizer holds the model's parameters and is stepped, and that the labels match the inputs. "
        "The learning rate may be too low, or so high that the model collapsed in its first steps.",
    )


def stalled(phrases: Phrases, event: events.Stalled) -> Words:
    span = phrases.span(event.step, event.last_step)
    scale = "" if event.final_scale is None else f" The loss scale ends at {event.final_scale:g}."
    return {
        "rewards": Words(
            f"The rewards within each group are equal {span}, so every advantage is 0 and nothing is learned.",
            "Check that the reward differs between completions. The prompts may be too hard or too easy, or the "
            "temperature too low.",
        ),
        "lr": Words(
            f"The learning rate is 0 {span}, so the weights do not change.",
            "Check the scheduler's total number of steps, and that it is stepped once per optimizer step.",
        ),
        "grad_norm": Words(
            f"Every gradient is 0 {span}, so nothing is learned.",
            "Look for a detach(), a mask that hides everything, labels that are all ignored, or dead units.",
        ),
        "matrices": Words(
            f"The gradient of every weight matrix is 0 {span}, so only biases are trained.",
            "All units have probably died: start again with a lower learning rate. Otherwise, look for a detach().",
        ),
        "scaler": Words(
            f"The gradients overflow at every step {span}, so the loss scaler skips every update.{scale}",
            "A lower loss scale did not help, so look for a bug in the backward pass, or use bf16 instead of fp16.",
        ),
    }[event.reason]
