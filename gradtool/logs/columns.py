"""Tells from a column's name which quantity it holds."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

STEP, LOSS, GRAD_NORM, LR, LOSS_SCALE = "step", "loss", "grad_norm", "lr", "loss_scale"
REWARD, KL, ENTROPY, EQUAL_REWARDS = "reward", "kl", "entropy", "equal_rewards"
SIGNALS = (LOSS, REWARD, GRAD_NORM, LR, LOSS_SCALE, KL, ENTROPY, EQUAL_REWARDS)  # most informative first
CORE_SIGNALS = (LOSS, REWARD, GRAD_NORM)  # a run can be diagnosed from any one of these
QUANTITIES = (STEP, LOSS, GRAD_NORM, LR, LOSS_SCALE, REWARD, KL, ENTROPY, EQUAL_REWARDS)
# Columns that are not signals, but tell which rows to use and in what order.
EPOCH, EPISODE, RANK, CLOCK, EVALUATION, EXTRA = "epoch", "episode", "rank", "clock", "evaluation", "extra"
# Text columns. A table in long format names each row's metric, and maybe its run, in these.
PHASE, KEY, RUN = LABELS = "phase", "key", "run"
VALUE = "value"
# Unnamed numbers in a printed line: the 10 of `10/500` after a bar or in brackets, the 500, a leading number.
BAR, COUNTER, TOTAL, LEADING = "progress bar", "[n/total]", "[/total]", "first number"

WEAK_COUNTER = 4  # from this preference on, a counter may also be a size or count micro-batches
GUESS = 10  # from this preference on, a name only suggests its quantity

# Patterns for names in lower case without punctuation. A pattern's position is its preference.
_ALIASES = {
    STEP: (
        r"(global|optim|optimizer)steps?",
        r"steps?(num|number)?|currentsteps?",
        r"it(er|eration)s?(num)?|numupdates",
        r"(global|total|num|n|cur|current)(iter(ation)?s?|updates?|timesteps)|(update|opt|completed|g|env)steps?"
        r"|timetotaltimesteps|timesteps",
        r"(step|iter)(id|idx|index|no|count)|(global|mini)?batch(es|idx|id|index|num|no)?|updates?|itr?|s|i|b"
        r"|(total|num|n)steps|round",
    ),
    LOSS: (
        r"lossstep|(step|batch)loss",  # Lightning logs `loss_step` beside `loss_epoch`
        r"loss(es)?(train|training)?",
        r"totalloss",
        r"lmloss",
        r"loss(es)?(train)?total(loss)?(step)?|total(train|training)?loss(step)?|reducedtrainloss|lossmetricsglobalavgloss",
        r"lmlosslmloss|trl|trloss|tloss|loss(train)?(iter|batch)|(iter|step|batch)trainloss|lossloss",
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
    REWARD: (
        r"rewards?",
        r"(critic|env|rollout|charts)?(mean|avg|average|total|ep|episode|episodic|running)*(rewards?|rew|returns?)"
        r"(mean|avg|total)?|objective(scores|rlhfreward)|ppomeanscores|criticscoremean",
    ),
    KL: (
        r"kl",
        r"(objective|losses|policy|actor|critic)?(approx|mean|ppo|reward)?kl(div|divergence|avg|mean|penalty)?",
    ),
    ENTROPY: (r"entropy", r"(objective|losses|policy|actor)entropy(avg)?"),
    EQUAL_REWARDS: (r"fracrewardzerostd",),
    EPOCH: (r"epochs?(num|idx|no)?|(current|cur)epoch|ep|epo|e",),
    EPISODE: (r"episodes?(num|idx)?",),
    RANK: (r"(global)?rank",),
    PHASE: (r"split|phase|mode|stage|type|event|subset|set|dataset",),
    CLOCK: (r"walltime|timestamp",),
    EXTRA: (r"runtime|totalflos|(numberof)?skippediterations|rewards?std|train",),  # dialects read these
    KEY: (r"key|tag|metric(name|key)?|name|variable",),
    VALUE: (r"value",),
    RUN: (r"run(name|id|uuid)?|dirname",),
}
_PREFIX = r"(?:train|training|trainer|metrics?|logs?|optim|optimizer)*"
_PATTERNS = [
    (quantity, preference, re.compile(f"{_PREFIX}(?:{alias})"))
    for quantity, aliases in _ALIASES.items()
    for preference, alias in enumerate(aliases)
]
EVALUATING = r"e?val|valid(?:ate|ation|ating)?|evaluat(?:ion|ing|e)|test(?:ing)?|dev"
_EVALUATION = re.compile(rf"(?<![a-z])({EVALUATING}|v(?= ?loss))(loss)?(?![a-z])", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_MEAN_WORDS = {"epoch", "avg", "ave", "average", "mean", "running", "smooth", "smoothed", "ema", "moving"}
_PLAIN_WORDS = {"train", "training", "tr", "loss", "losses", "step", "batch", "iter", "grad", "norm"}
_TOTAL_WORDS = {"total", "tot", "all", "sum", "overall", "combined"}
# These words make a name a setting or a statistic of the quantity, as in `loss_weight` or `max_lr`.
_OTHER_FIGURE = re.compile(
    r"scal(e|er|ing)|weights?|coeff?|coefficient|lambda|factor|fn|func|function|type|name|time|ms|std|var|w"
    r"|min|max|best|lowest|final|initial|init|base|start|end|peak|warmup|decay|ratio|count|num|number|threshold"
    r"|window|tokens|samples|ppl|delta|diff|momentum|mult|multiplier|steps|interval|target|patience|nan|from|to"
    r"|by|than|vs|every|freq|gap|change|improvement|previous|prev|mode|schedule|scheduler|gamma|alpha|drop"
)
_SUGGESTIVE = {
    LOSS: re.compile(r"loss(es)?\b"),
    GRAD_NORM: re.compile(r"\bgrad.*norm|\bnorm.*\bgrad|\bgnorm\b|^(norm|gn|grad)$"),
    REWARD: re.compile(r"^(?!.*\b(acc|model)).*\brewards?\b"),
    LR: re.compile(r"\blrs?\b|\blearning rate\b"),
}
_OTHER_LOSS = re.compile(r"\b(nll|mse|xent|cross entropy|ce|bce|cost|err [dg])\b")


class Meaning(NamedTuple):
    """What a column's name says about its values."""

    quantity: str
    preference: int = 0  # lower is better
    is_mean: bool = False  # an epoch's mean, or a running mean
    is_part: bool = False  # may be one term of the loss, or one parameter group's value


_UNNAMED = {
    "_step": Meaning(STEP, 3),  # W&B counts calls to `log`
    COUNTER: Meaning(STEP, WEAK_COUNTER + 1),
    BAR: Meaning(STEP, WEAK_COUNTER + 2),
    LEADING: Meaning(STEP, WEAK_COUNTER + 3),
    TOTAL: Meaning(TOTAL),
}
NO_MEANING = Meaning("", GUESS)


@lru_cache(maxsize=1 << 14)
def meaning_of(name: str) -> Meaning:
    """Matches a name against the known aliases, and then against words that suggest a quantity."""
    run, key = run_and_key(re.sub(r" \([0-9]+\)$", "", name))
    if key in _UNNAMED:
        return _UNNAMED[key]
    if key.endswith(("__MIN", "__MAX")):  # the band around a W&B chart's line
        return NO_MEANING
    words = words_of(key)
    if names_evaluation(" ".join(words)) or _EVALUATION.fullmatch(run):
        return Meaning(EVALUATION)
    letters = normalized(key)
    if key.startswith("lr-"):  # Lightning's `lr-AdamW`, or `lr-AdamW/pg1` with several groups
        return NO_MEANING if key.endswith(("-momentum", "-weight_decay")) else Meaning(LR, 1)
    for quantity, preference, pattern in _PATTERNS:
        if pattern.fullmatch(letters):
            return Meaning(quantity, preference)
    if any(map(_OTHER_FIGURE.fullmatch, words)):
        return NO_MEANING
    phrase, is_mean = " ".join(words), not _MEAN_WORDS.isdisjoint(words)
    for quantity, hint in _SUGGESTIVE.items():
        if hint.search(phrase):
            is_plain = _PLAIN_WORDS.issuperset(set(words) - _MEAN_WORDS) and not re.search(r"[0-9]", key)
            return Meaning(quantity, GUESS, is_mean, not is_plain and _TOTAL_WORDS.isdisjoint(words))
    is_loss = _OTHER_LOSS.search(phrase) or key.startswith("l_")
    return Meaning(LOSS, GUESS + 1, is_mean, True) if is_loss else NO_MEANING


def quantity_of(name: str) -> str:
    """The quantity that a name stands for, or an empty string."""
    return meaning_of(name).quantity


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def run_and_key(name: str) -> tuple[str, str]:
    """Splits `run - key`, as a W&B chart export names its columns. The run is empty for other names."""
    run, _, key = name.rpartition(" - ")
    return run, key


def normalized(name: str) -> str:
    """The name in lower case, without punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def names_evaluation(text: str) -> bool:
    return bool(_EVALUATION.search(text))
