"""Messages about what caused a spike or a divergence."""

from __future__ import annotations

import shlex

from gradtool.diagnosis import events
from gradtool.names import abridged, some_of
from gradtool.report.origin import shown_path
from gradtool.report.wording.phrases import Phrases, Words, joined

QK_NORM = "Add QK-norm, or cap the logits; a lower learning rate or more weight decay slows their growth."
_USUAL = {
    ("optimizer",): "The optimizer's statistics look normal.",
    ("attention",): "The attention logits look normal.",
    ("optimizer", "attention"): "The optimizer and attention look normal.",
}


def read_command(event: events.Blamed) -> str | None:
    return event.batch and f"gradtool batch {shlex.quote(shown_path(event.batch))}"


def blame_words(phrases: Phrases, event: events.Blamed) -> Words:
    """Describes the cause. If none was found, says what was ruled out, and gives no advice."""
    usual = _USUAL.get(event.usual)
    if event.blame == "data":
        read = (
            f"Inspect the batch with `{read_command(event)}`" if event.batch else "Inspect that step's batch"
        )
        return Words(joined([_samples(event), usual]), f"{read}, and filter such samples out of the data.")
    if event.blame == "attention":
        grown = f"from {event.first_logit:.3g} at the start to {event.logit:,.0f}"
        return Words(
            joined([f"The largest attention logit of {event.layer} had grown {grown}.", usual]), QK_NORM
        )
    if event.jump_step is not None:
        jump = f"from {event.jump_from:.3g} to {event.jump_to:.3g} at {phrases.step(event.jump_step)}"
        return Words(
            joined([f"The learning rate had jumped {jump}.", usual]),
            "Check the learning rate schedule. If the jump is intended, warm up to the new rate.",
        )
    if event.blame == "optimizer":
        where = f", most of all in {abridged(event.tensors)}" if event.tensors else ""
        behind = (
            f"Adam's second moment had fallen behind the squared gradient{where}: at step {event.moment_step} the RMS "
            f"of gradient / sqrt(second moment) was {event.moment_ratio:.1f}, where 1 is normal."
        )
        return Words(
            joined([behind, usual]), "Lower beta2 to 0.95, raise eps, or clip the update as StableAdamW does."
        )
    return Words(joined(["No sample's gradient stands out." if (event.batch_size or 0) > 1 else None, usual]))


def _samples(event: events.Blamed) -> str:
    whole = "The rise came with that step's batch."
    if not event.samples or event.batch_size == 1:
        return whole
    is_one, rank = len(event.samples) == 1, event.rank
    which = f"Sample{'' if is_one else 's'} {some_of(event.samples)}"
    which += f" of {event.batch_size}" if rank is None else f" of rank {rank}"
    among = "" if rank is None else f" over all {event.batch_size} samples"
    sentence = (
        f"{which} give{'s' * is_one} {min(event.share or 0, 0.99):.0%} of the squared gradient norm{among}."
    )
    if not event.stands_out:
        return f"{whole} {sentence.removesuffix('.')}, the largest share."
    if not event.positions:
        return sentence
    first, last = event.positions
    where = f"Position {first} gives" if first == last else f"Positions {first} to {last} give"
    whose = "its share" if is_one else f"sample {event.samples[0]}'s share"
    return f"{sentence} {where} {event.positions_share:.0%} of {whose}."
