"""Messages for the early warnings of a divergence."""

from __future__ import annotations

from gradtool.diagnosis import events
from gradtool.names import some_of
from gradtool.report.wording.blame import QK_NORM
from gradtool.report.wording.phrases import Phrases, Words, joined

HEADLINES = {
    "attention_growth": "the attention logits are growing",
    "logit_drift": "the output logits are drifting",
    "large_update": "the updates are large relative to the weights",
}


def attention_growth(phrases: Phrases, event: events.AttentionGrowth) -> Words:
    sentences = [
        f"The largest attention logit of {event.tensor} grew from {event.first_logit:.3g} at the start to "
        f"{event.logit:,.0f} at step {event.step}.",
        f"Its last value is {event.final_logit:,.0f}." if event.final_logit != event.logit else None,
        f"The logits also grew in {some_of(event.others, 2)}." if event.others else None,
        "Such growth often ends in spikes or a divergence.",
    ]
    return Words(joined(sentences), QK_NORM)


def logit_drift(phrases: Phrases, event: events.LogitDrift) -> Words:
    source = f" from {event.tensor}" if event.tensor else ""
    sentences = [
        f"The mean log-sum-exp of the logits{source} went from {event.first_logsumexp:.3g} at the start to "
        f"{event.logsumexp:.3g} at step {event.step}.",
        f"Its last value is {event.final_logsumexp:.3g}."
        if event.final_logsumexp != event.logsumexp
        else None,
        "Logits far from 0 lose precision, which can end in a divergence.",
    ]
    return Words(
        joined(sentences),
        "Add a z-loss (1e-4 * logsumexp(logits) ** 2), or weight decay on the output layer.",
    )


def large_update(phrases: Phrases, event: events.LargeUpdate) -> Words:
    rate = f" The learning rate was {event.lr:.3g}." if event.lr else ""
    return Words(
        f"From step {event.since} to {event.step}, each update changed {event.tensor} by about {event.ratio:.0%} "
        f"of its norm.{rate}",
        "Lower the learning rate, at least for that layer, or initialize its weights larger.",
    )
