"""Names the numbers in a printed line, from the text between them."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from gradtool.logs.columns import (
    BAR,
    CORE_SIGNALS,
    COUNTER,
    EPISODE,
    EPOCH,
    EVALUATING,
    GUESS,
    LEADING,
    LOSS,
    RANK,
    SIGNALS,
    STEP,
    TOTAL,
    meaning_of,
    names_evaluation,
    quantity_of,
)


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.ASCII | re.IGNORECASE)


NUMBER = _pattern(
    r"(?=[-+.\dni])(?:(?<![\w.])|(?<=step|iter)|(?<=epoch|batch)|(?<=\bep|\bit)|(?<=\b[eb])|(?<=loss)(?=\d+\.))"
    r"([+-]?(?:(?:\d{1,3}(?:,\d{3})+(?![\d.])|\d+(?:\.\d+)?|\.\d+)(?:e[+-]?\d+)?"
    r"|(?:nan|inf|infinity)(?!\w| count| skip| iter)))"
)
RESUMING = _pattern(
    r"resum(ing|ed) (\w+ )?(from|at)|continuing training from|successfully loaded checkpoint"
    r"|restored all states|finished loading the checkpoint"
)
COUNTS = (STEP, EPOCH, EPISODE)
# torchrun, torch.distributed's tracebacks, `srun --label` and `mpirun --tag-output`. A number is `#` here.
_RANK = _pattern(r"^ *(#): (?!loss)|\[(?:rank|default)[ :=_]*(#)|^\[#,(#)\]<std|^\W*rank[ :=_]*(#)")
RANK_PREFIX = _pattern(r"\b(rank|default)_?(?=\d)")
_NAME = _pattern(
    r"(?P<phrase>[a-z_][\w./@-]*(?: [a-z_][\w./@-]*)*)(?: ?[(\[](?P<note>[a-z/ ]+)[)\]])?['\"\]]?"
    r"(?:\s*(?:[:=]+|-+>?)\s*|\s*)(?:(?:tf\.tensor|tensor|array|np\.float\d+)\(|[\[('\"#] *)*$"
)
_CELL = _pattern(r"^\| *([\w/ ]+?) *\| *$")  # `| loss | 2.5 |`
_OUT_OF = _pattern(r"\]? ?/ *\[?| of | out of ")
_BAR_BEFORE = _pattern(r"%\s*\|[^|]*\| *$|[\u2500-\u259f] +$")
_BAR_AFTER = _pattern(r" \[[=>.]+\]| +[\u2500-\u259f]| \[$")
_COUNTER_BEFORE = _pattern(r"(?:[\[(|]|\] |^[:,]? |train(?:ing)?:? | - |^) *$")
_COUNT_AFTER = _pattern(r"(?:-?th)? ?(epoch|step|iter(?:ation)?|batch|episode)(?:e?s)?\b")
# `Loss at step 5: 2.5`
_SUBJECT = _pattern(r"((?:\w+ )?loss) (?:at|after|for|in|on|over|of|@) (?:the )?(?:[a-z-]+[ :#]*){0,2}$")
_PREDICATE = _pattern(r"(?: ?[a-z]+)? *(?:[:=]|is|was) *(?:tensor\()?")
_PHASE = _pattern(
    rf"(train)|(?<![\w./=-])({EVALUATING}|best (?:model|checkpoint)|saving|saved)(?![\w/=-]|\.\w| ?(?:set )?size)"
)
# Words before a name that are no part of it: they belong to the sentence, or to the previous number.
_FILLER = _pattern(
    r"info|debug|warning|root|__main__|main|at|the|a|with|and|has|is|of|for|in|on|current|finished|done|completed?"
    r"|m?s|secs?|seconds|min|[mg]i?b|\w+/s(ec)?|m?s/\w+|.*[.-]|\w+\.py|steps?|iter(ation)?s?|this|cur|ended|.*\d"
)
# Words that make a name another quantity: `time per iteration`, `params norm`, `max lr`.
_QUALIFIER = _pattern(
    r"per|skipped|nan|max|min|best|last|total|warmup|save|every|micro|accumulation|time|base|initial|next|left"
    r"|params?|parameters?|weights?|update|layer|act|activation|clip|optimization|remaining|attempted|of|num"
    r"|cross|from|to"
)
_TRANSLATED = {
    "\N{NO-BREAK SPACE}": " ",
    "\N{FULLWIDTH COLON}": ":",
    "\N{FULLWIDTH COMMA}": ",",
    "train/val ": "train ",  # `train/val loss: 0.5/0.6`
    " (Train/Val)": "",
    "\u635f\u5931": " loss",  # in Chinese
}
_LONGEST_NAME = 80


def names_between(texts: Sequence[str], requested: Collection[str]) -> tuple[str, ...]:
    """The name of each number in a line, given the texts around the numbers. An unknown or repeated name is empty."""
    for old, new in _TRANSLATED.items():
        texts = [text.replace(old, new) for text in texts]
    texts = [_CELL.sub(r"\1: ", texts[0]), *texts[1:]]
    names: list[str] = []
    phase, subject = "", None
    for at, before in enumerate(texts[:-1]):
        for training, other in _PHASE.findall(before):
            phase = "" if training else other if names_evaluation(other) else "eval"
        before = before[-_LONGEST_NAME:]
        name = _name_after(before, requested)
        if at and _OUT_OF.fullmatch(before):
            name = TOTAL if quantity_of(names[-1]) == STEP else ""
        elif subject and _PREDICATE.fullmatch(before):
            name, subject = _name_in(subject[1], requested), None
        elif name not in requested:
            name = _count_name(name, texts, at, names)
        if found := _SUBJECT.search(before):
            last = before.strip(" :#").rpartition(" ")[2]
            subject, name = found, last if quantity_of(last) in COUNTS else _count_name("", texts, at, names)
        if phase and quantity_of(name) in CORE_SIGNALS and "train" not in name.lower():
            name = f"{phase} {name}"
        names.append(name)
    if rank := _RANK.search(line := "#".join(text.replace("#", " ") for text in texts)):
        names[line.count("#", 0, rank.start(rank.lastindex or 0))] = RANK
    if not any(name in requested or quantity_of(name) in SIGNALS for name in names):
        # A counter on a line without metrics may apply to the lines below, unless it is an evaluation's or a setting.
        is_setting = re.search(
            r"(?i)(?<!time)(step|iter|iteration|epoch|batch|episode)e?s\W*#|# (epoch|step)s", line
        )
        names = [
            "" if (phase or is_setting) and quantity_of(name) in (*COUNTS, TOTAL) else name for name in names
        ]
    return tuple("" if name in names[:at] else name for at, name in enumerate(names))


def _name_after(text: str, requested: Collection[str]) -> str:
    """The name that a text gives to the number that follows it."""
    if not (found := _NAME.search(text)):
        return ""
    phrase = re.sub(r"( (on|for) [a-z ]+)? (is|was)$| (of|value)$", "", found["phrase"])
    name, note = _name_in(phrase, requested), found["note"] or ""
    return f"{name} ({note})" if note in ("s", "ms") or names_evaluation(note) else name


def _name_in(phrase: str, requested: Collection[str]) -> str:
    """The last words of a phrase that name a metric or counter, such as `grad norm`."""
    words = phrase.split(" ")
    for length in range(min(len(words), 3), 0, -1):
        name, previous = " ".join(words[-length:]), "".join(words[-length - 1 : -length])
        meaning = meaning_of(name)
        if name in requested:
            return name
        if meaning.preference < GUESS and meaning.quantity in (*SIGNALS, *COUNTS):
            is_other_loss = (
                meaning.quantity == LOSS and length == 1 and previous and not _FILLER.fullmatch(previous)
            )
            if not (_QUALIFIER.fullmatch(previous) or is_other_loss):
                return name
            break
    kept = words[-3:]
    while any(map(_FILLER.fullmatch, kept[:-1])) and kept[:-1] != ["of"]:
        kept.pop(0)
    return " ".join(kept)


def _count_name(name: str, texts: Sequence[str], at: int, names: list[str]) -> str:
    """Names a printed number as a step, an epoch or a progress bar's count if the text around it shows that."""
    before, after, further = texts[at], texts[at + 1], "".join(texts[at + 2 : at + 3])
    is_date = further[:1] in ("/", ".") or (further in (" ", "-") and texts[at + 3 : at + 4] == [":"])
    is_fraction = bool(_OUT_OF.fullmatch(after)) and not is_date
    is_at_bar = _BAR_BEFORE.search(before) or _BAR_AFTER.match(further)
    if is_fraction and is_at_bar and quantity_of(name) != EPOCH:
        return BAR
    if quantity_of(name) in COUNTS:  # `step: 30ms` is a time
        return "" if re.match(r" ?m?s\b|%|\.[a-z]", after) else name
    if quantity_of(name) in SIGNALS:  # not a file's name, or code in a traceback
        return "" if re.match(r"\.[a-z]| \*", after) else name
    if any(quantity_of(earlier) in CORE_SIGNALS for earlier in names):  # `Acc: 50% (64/128)` counts no steps
        return COUNTER if is_fraction and before.strip() == "[" else name
    if (unit := _COUNT_AFTER.match(further if is_fraction else after)) and not is_fraction:
        names_next = len(texts) > at + 2 and re.fullmatch(r"\W*", after[unit.end() :]) and after[0] == " "
        if not names_next or before.endswith(("after ", "at ", "the ")):
            return unit[1]
    # An epoch comes before its batch: `[3/30][10/100]`, `[3][10/100]`, `Train: 3 [10/100]`, `[3, 2000]`.
    following = further if is_fraction else after
    is_bracketed = before.rstrip().endswith("[")
    if is_bracketed and re.fullmatch(r"\] ?\[ *", following) and EPOCH not in map(quantity_of, names):
        return EPOCH
    if name.lower() == "train" and after.rstrip() == " [":
        return EPOCH
    if is_bracketed and re.fullmatch(", +", after) and further.startswith("]"):
        return EPOCH
    if is_fraction and (unit or _COUNTER_BEFORE.search(before)):
        return COUNTER
    if names[-1:] == [EPOCH] and after[:1] == "]":
        return COUNTER
    starts_line = at == 0 and not before.strip("[# ")
    return LEADING if starts_line and re.match(r"\]?[:,]?\s+(\| *)?[a-zA-Z]", after) else name
