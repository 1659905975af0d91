"""What a training log's column or key holds, going by its name."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

STEP, LOSS, GRAD_NORM, LR, LOSS_SCALE = QUANTITIES = ("step", "loss", "grad_norm", "lr", "loss_scale")
SIGNALS = QUANTITIES[1:]
# These are no signals, but tell which rows count, and in what order.
EPOCH, RANK, PHASE, CLOCK, TOTAL = "epoch", "rank", "phase", "clock", "total"
EVALUATION, SUMMARY, SKIPPED = "evaluation", "summary", "skipped"
# A table with one value in each row names that value, and maybe its run, in other columns.
KEY, VALUE, RUN = "key", "value", "run"
# What printed output shows without a name: `10/500` after a bar or in brackets, that 500, and a first number.
BAR, COUNTER, COUNTER_TOTAL, LEADING = "progress bar", "[n/total]", "[/total]", "first number"

GUESS = 10  # the preference from which a name only suggests its quantity
MEAN = 20  # and from which it is a mean over an epoch, or a running one

# Names without case or punctuation. Where a log has several, the earliest pattern is used.
_ALIASES = {
    # W&B counts its own calls as `Step` or `_step`, so the trainer's count comes first.
    STEP: (
        r"(global|optim|optimizer)steps?",
        r"steps?(num|number)?|currentsteps?",
        r"iter(ation)?s?(num)?|numupdates",
        r"(global|total|num|n|cur|current)(iter(ation)?s?|updates?)|(update|opt|completed|g)steps?",
        r"(step|iter)(id|idx|index|no|count)|(global|mini)?batch(es|idx|id|index|num|no)?|updates?|itr?|s",
    ),
    # Lightning logs `loss_step` beside `loss_epoch`, and the latter is no step's loss.
    LOSS: (
        r"lossstep|(step|batch)loss",
        r"loss(train|training)?",
        r"totalloss",
        r"lmloss",
        r"loss(train)?total(step)?|total(train)?loss(step)?|(lossmetrics)?globalavgloss|reducedtrainloss",
        r"lmlosslmloss|trl|trloss|crossentropyloss|loss(train)?(iter|batch)|(iter|step|batch)trainloss",
    ),
    GRAD_NORM: (
        r"(global|total)?(grad|grads|gradient|gradients|g)(l2|2|20)?norm(total|global)?(step)?",
        r"totalnorm|globalnorm|l2normgradglobal|gradnormgradnorm|normgrad|gradglobalnorm",
    ),
    LR: (r"lr|learningrate", r"(current|cur|last)(lr|learningrate)|lrstep|learningratelearningrate"),
    LOSS_SCALE: (
        r"loss(scale|scaling)|(amp|grad|scaler|gradscaler)scale|amplossscale",
        r"(cur|current)(loss)?scale|lossscalelossscale|lossscaler",
    ),
    EPOCH: (r"epochs?(num|idx)?|currentepoch|ep",),
    RANK: (r"(global)?rank",),
    PHASE: (r"split|phase|mode|stage|type|event|subset",),
    CLOCK: (r"walltime|timestamp",),
    SUMMARY: (r"trainruntime|totalflos",),
    SKIPPED: (r"(numberof)?skippediterations",),
    KEY: (r"key|tag|metric(name|key)?|name|variable",),
    VALUE: (r"value",),
    RUN: (r"run(name|id|uuid)?|dirname",),
}
_TRAINING_PREFIX = r"(?:train|training|trainer|metrics?|logs?|optim|optimizer)*"
_PATTERNS = [
    (quantity, preference, re.compile(f"{_TRAINING_PREFIX}(?:{alias})"))
    for quantity, aliases in _ALIASES.items()
    for preference, alias in enumerate(aliases)
]
_LIGHTNING_LR = re.compile(r"lr-(?:[a-z]*(?:adam|sgd|ada|rms|lion|lamb|muon)[a-z0-9]*)(?:-\d+)?(/.+)?")
_EVALUATION = re.compile(
    r"(?<![a-z])(e?val|valid(ate|ation|ating)?|evaluat(ion|ing|e)|test(ing)?|dev)(?![a-z])", re.IGNORECASE
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_REPEAT_MARK = re.compile(r" \([0-9]+\)$")
_MEAN_WORDS = {"epoch", "avg", "average", "mean", "running", "smooth", "smoothed", "ema", "moving"}
_PLAIN_WORDS = {"train", "training", "total", "loss", "losses", "step", "grad", "norm"}
# With one of these, a name is a setting or a statistic of the quantity rather than the quantity.
_OTHER_FIGURE = re.compile(
    r"scal(e|er|ing)|weights?|coeff?|coefficient|lambda|factor|fn|func|function|type|name|time|ms|std|var"
    r"|min|max|best|lowest|final|initial|init|base|start|end|peak|warmup|decay|ratio|count|num|number|threshold"
    r"|window|mask|tokens|samples|ppl|delta|diff|momentum|mult|multiplier|steps|interval|target|patience|nan"
)
_SUGGESTIVE = {
    LOSS: re.compile(r"loss(es)?\b|\b(nll|mse|xent|cross entropy)\b"),
    GRAD_NORM: re.compile(r"\bgrad.*norm|\bnorm.*\bgrad|\bgnorm\b|^(norm|gn|grad)$"),
    LR: re.compile(r"\blrs?\b|\blearning rate\b"),
}
_REINFORCEMENT = re.compile(
    r"\b(rewards?|rew|advantages?|(episodic|episode|ep|mean|average|avg) returns?"
    r"|(policy|actor|critic|pg|qf|td) loss)\b"
)
_SETTING_WORDS = {
    "weight",
    "weights",
    "coef",
    "coeff",
    "scale",
    "scaling",
    "factor",
    "model",
    "fn",
    "type",
    "use",
}
# DPO and reward models log rewards too, but learn from fixed pairs, so their loss does show progress.
_PREFERENCES = re.compile(r"\b(chosen|rejected|margins?)\b")


class Meaning(NamedTuple):
    quantity: str
    preference: int = 0  # lower is better
    one_of_several: bool = False  # a parameter group's learning rate


_UNNAMED = {
    "_step": Meaning(STEP, 3),
    COUNTER: Meaning(STEP, 6),
    BAR: Meaning(STEP, 7),
    LEADING: Meaning(STEP, 8),
    COUNTER_TOTAL: Meaning(TOTAL),
}


@lru_cache(maxsize=1 << 16)
def meaning_of(name: str) -> Meaning | None:
    run, key = run_and_key(_REPEAT_MARK.sub("", name.strip()))
    if key in _UNNAMED:
        return _UNNAMED[key]
    if key.endswith(("__MIN", "__MAX")):  # the band around a W&B chart's line
        return None
    words = [word.lower() for word in _WORD.findall(key)]
    if names_evaluation(" ".join(words)) or _EVALUATION.fullmatch(run):
        return Meaning(EVALUATION)
    if lightning := _LIGHTNING_LR.fullmatch(key.lower()):
        is_rate = not key.lower().endswith(("-momentum", "-weight_decay"))
        return Meaning(LR, 1, one_of_several=bool(lightning[1])) if is_rate else None
    letters = bare(key)
    for quantity, preference, pattern in _PATTERNS:
        if pattern.fullmatch(letters):
            return Meaning(quantity, preference)
    return _suggested_by(words)


def _suggested_by(words: list[str]) -> Meaning | None:
    if any(map(_OTHER_FIGURE.fullmatch, words)):
        return None
    phrase = " ".join(words)
    quantity = next((quantity for quantity, hint in _SUGGESTIVE.items() if hint.search(phrase)), None)
    if quantity is None:
        return None
    if re.search(r"(val|valid|test)loss", phrase):
        return Meaning(EVALUATION)
    is_whole = _PLAIN_WORDS.issuperset(set(words) - _MEAN_WORDS) or "total" in words
    is_training = not {"train", "training"}.isdisjoint(words)
    is_mean = not _MEAN_WORDS.isdisjoint(words)
    preference = (MEAN if is_mean else GUESS) + 2 * (not is_whole) + (not is_training)
    return Meaning(quantity, preference, one_of_several=quantity == LR)


def quantity_of(name: str) -> str | None:
    meaning = meaning_of(name)
    return meaning.quantity if meaning else None


def preference_of(name: str) -> int:
    meaning = meaning_of(name)
    return meaning.preference if meaning else 0


def is_needed(name: str, requested: Collection[str]) -> bool:
    """Whether a column's cells are worth keeping."""
    return name in requested or meaning_of(name) is not None


def is_reinforcement_learning(names: Collection[str]) -> bool:
    worded = ([word.lower() for word in _WORD.findall(run_and_key(name)[1])] for name in names)
    phrases = ", ".join(" ".join(words) for words in worded if _SETTING_WORDS.isdisjoint(words))
    return bool(_REINFORCEMENT.search(phrases)) and not _PREFERENCES.search(phrases)


def run_and_key(name: str) -> tuple[str, str]:
    """A W&B chart export puts the run's name first."""
    run, _, key = name.rpartition(" - ")
    return run, key


def bare(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def names_evaluation(text: str) -> bool:
    return bool(_EVALUATION.search(text))
