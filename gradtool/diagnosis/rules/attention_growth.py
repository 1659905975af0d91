"""Warns of growing attention logits (Wortsman et al., arXiv 2309.14322).

`attention_growth`: An early warning: a layer's largest attention logit stays over `attention_logit`, and over
`attention_factor` times its initial value.

With such logits the softmax picks a single key, and its gradient turns erratic. The second condition spares a
pretrained model that has large logits from the start.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtool.diagnosis.events import AttentionGrowth, Event
from gradtool.diagnosis.facts import RunFacts


def detect(facts: RunFacts) -> Iterator[Event]:
    grown = [growth for growth in facts.attention_growth if growth.since < facts.readings.died_at]
    for growth in grown[:1]:
        logits = facts.run.stability.attention_logits[growth.layer]
        yield AttentionGrowth(
            step=growth.step,
            tensor=growth.layer,
            first_logit=growth.first,
            logit=logits.values.item(logits.row_at(growth.step)),
            final_logit=logits.values.item(-1),
            others=tuple(other.layer for other in grown[1:]),
        )
