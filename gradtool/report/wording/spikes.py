"""Messages for a spike, in a diagnosis and during training."""

from __future__ import annotations

from gradtool.diagnosis import events
from gradtool.report.wording.blame import blame_words, read_command
from gradtool.report.wording.phrases import Phrases, Words, joined, times

_SIGNALS = {"loss": "loss", "grad_norm": "gradient norm", "update_norm": "update norm"}
_OUTCOMES = {
    "passed": "It came back down.",
    "stayed": "It stayed high.",
    "open": "It is too soon to tell whether it will come back down.",
}


def spike(phrases: Phrases, event: events.Spike) -> Words:
    rise = f"from a median of {event.baseline:.3g} to {event.peak:.3g}"
    if event.signal != "loss":
        rise = f"to {times(event.peak / event.baseline)} its recent median"
        if not phrases.run.precision.inferred:
            rise += f" of {event.baseline:.3g}"
    where = f", most of all in {event.tensor}" if event.tensor else ""
    when = phrases.span(event.step, event.last_step).capitalize()
    sentence = f"{when}, the {_SIGNALS[event.signal]} rose {rise}{where}."
    evidence, advice = blame_words(phrases, event)
    resume = None
    if (resumed := phrases.after_resume(event.step or 0)) is not None and not event.stands_out:
        resume = f"The spike began just after the resume at {phrases.unit} {resumed}."
        advice = "Check that the resume restored the weights and the optimizer's state."
    if advice is None:
        advice = f"Inspect {phrases.batches(event.step, phrases.run.signals.get(event.signal))}"
        advice += f" with `{read_command(event)}`." if event.batch else "."
    course = [_OUTCOMES[event.outcome], resume, evidence, _clipping(event), _recovery(phrases, event)]
    return Words(
        joined(
            [
                sentence,
                *course,
                phrases.other_occurrences(event, "There were similar spikes"),
                _shared(phrases, event),
            ]
        ),
        advice,
    )


def announcement(phrases: Phrases, event: events.Spike) -> tuple[str, list[str]]:
    """Returns the headline and the detail lines that the recorder prints when a spike begins."""
    size = f"{event.peak:.3g}, where {event.baseline:.3g} is usual"
    if event.signal != "loss":
        size = f"{times(event.peak / event.baseline).removesuffix('x')} times its usual size"
    evidence, advice = blame_words(phrases, event)
    last = f"Try: {advice}" if advice else None
    if event.batch and event.blame in ("data", None):
        last = f"Inspect the batch: {read_command(event)}"
    lines = [joined([evidence, _clipping(event)]), last]
    return f"step {event.step}: the {_SIGNALS[event.signal]} is {size}", list(filter(None, lines))


def _clipping(event: events.Spike) -> str | None:
    if event.grad_norm is None or event.signal == "update_norm":
        return None
    clip = "No gradient norm clipping was seen"
    if event.clip:
        is_caught = event.grad_norm > event.clip
        clip = (
            f"The gradient was clipped to a norm of {event.clip:g}"
            if is_caught
            else f"The gradient norm was under the clipping threshold of {event.clip:g}"
        )
    update = event.update_factor and f", and the update was {times(event.update_factor)} its usual size"
    return f"{clip}{update or ''}."


def _recovery(phrases: Phrases, event: events.Spike) -> str | None:
    if event.loss_outcome == "recovered":
        return f"The loss was back at its earlier level by {phrases.step(event.loss_recovered_at)}."
    if event.signal == "loss":
        return (
            "The loss has not returned to its earlier level."
            if event.loss_outcome == "stayed" and event.outcome == "passed"
            else None
        )
    return {
        "unharmed": "The loss was not affected.",
        "stayed": "The loss has not returned to its earlier level.",
    }.get(event.loss_outcome or "")


def _shared(phrases: Phrases, event: events.Spike) -> str | None:
    every = f"every {event.period:,} {phrases.unit}s" if event.period else None
    traits = [
        "at the same batch of each epoch" + (f", {every}" if every else "")
        if "epoch" in event.shared
        else every,
        f"always on rank {event.rank}" if "rank" in event.shared else None,
        "always from the same sample" if "sample" in event.shared else None,
    ]
    return f"The spikes recur {', and '.join(filter(None, traits))}." if any(traits) else None
