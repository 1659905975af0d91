"""The named numbers in a line that was printed for people, found in its shape."""

from __future__ import annotations

import re

from gradtool.logs.columns import (
    BAR,
    COUNTER,
    COUNTER_TOTAL,
    EPOCH,
    GUESS,
    LEADING,
    LOSS,
    QUANTITIES,
    RANK,
    STEP,
    meaning_of,
    names_evaluation,
    quantity_of,
)
from gradtool.logs.formats.shapes import Field

_FLAGS = re.ASCII | re.IGNORECASE
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
# torchrun, torch.distributed's tracebacks, `srun --label`, `mpirun --tag-output`, and people.
_RANK = re.compile(
    r"^\s*(0): |\[(?:rank|default)[ :=_]*(0)(?:/0)?\]|^\[0,(0)\]<std|^\W*rank[ :=_]*(0)", _FLAGS
)
_VALUE = re.compile(
    r"(?:(?<![\w.])|(?<=step|iter)|(?<=epoch))"
    r"(?P<value>[+-]?(?:(?:0(?:,0)*(?:\.0?)?|\.0)(?:e[+-]?0)?|(?:nan|inf|infinity)(?!\w| count| skip)))"
    r"(?:(?:\]? ?/ *| of )\[?(?P<total>0(?:,0)*)(?!\.0))?(?P<unit>\.?[a-z%][\w/%]*| \*)?",
    _FLAGS,
)
_NAME_BEFORE = re.compile(
    r"(?P<phrase>[a-z_][\w./@-]*(?: [a-z_][\w./@-]*)*)(?: ?\((?P<note>[\w/ ]+)\))?['\"]?"
    r"(?P<link> *[:=]\s*|\s*(?=[\[#])|\s+|(?<=[a-z]))(?:(?:tensor|array|np\.float0)\(|[\[('\"#] *)*$",
    _FLAGS,
)
_LEADING = re.compile(r" *(0)[:,]? +(?:\| *)?[a-z]", _FLAGS)
_SUBJECT = re.compile(
    r"(?P<name>(?:\w+ )?loss) (?:at|after|for|in|on|over|@) (?:(?P<counted>[a-z]+) *)?$", _FLAGS
)
_PREDICATE = re.compile(r"(?: [a-z]+)? *(?:[:=]|is) *", _FLAGS)
_WIDE_MARKS = {
    wide.encode().decode("latin-1"): narrow.ljust(len(wide.encode()))
    for wide, narrow in (
        ("\N{NO-BREAK SPACE}", " "),
        ("\N{FULLWIDTH COLON}", ":"),
        ("\N{FULLWIDTH COMMA}", ","),
    )
}
_LONGEST_NAME = 80
_BAR_BEFORE = re.compile(r"0%\s*\|[^|]*\| *$|\xe2\x94[\x81\x80] +$")
_BAR_AFTER = re.compile(r" \[[=>.]+\]| +\xe2\x94\x81")  # Keras
_DATE_AFTER = re.compile(r"/0| 0:0")
_COUNTER_BEFORE = re.compile(r"(?:[\[(]|(?:^|0\]?[:,]?|\|) ) *$|^$")
_EVALUATION_WORD = re.compile(r"(?<![\w./=-])[a-z]+(?![\w/=-]|\.\w)", _FLAGS)
_TRAINING = re.compile(r"train", _FLAGS)
# Before a name, these belong to the sentence or to the number before.
_FILLER = re.compile(
    r"info|debug|warning|root|__main__|main|at|the|a|with|and|has|is|of|for|in|on|current|finished|done|completed"
    r"|m?s|sec|seconds|[mg]i?b|\w+/s(ec)?|s/it|.*[.-]|\w+\.py",
    _FLAGS,
)
# And these make it another figure: `time per iteration`, `params norm`, `max lr`.
_QUALIFIER = re.compile(
    r"per|skipped|nan|max|min|best|last|total|warmup|save|every|micro|accumulation|time|base|initial|next|left"
    r"|params?|parameters?|weights?|update|layer|act|activation|clip|optimization|remaining|attempted|of",
    _FLAGS,
)


def plain(shape: str) -> str:
    """Without colours and wide punctuation. Spaces take their place, so that nothing moves."""
    for wide, narrow in _WIDE_MARKS.items():
        shape = shape.replace(wide, narrow)
    return _ESCAPE.sub(lambda match: " " * len(match[0]), shape)


def printed_fields(shape: str) -> list[Field]:
    fields = []
    if rank := _RANK.search(shape):
        fields.append(Field(RANK, *rank.span(rank.lastindex or 0)))
    if leading := _LEADING.match(shape):
        fields.append(Field(LEADING, *leading.span(1)))
    end, phase, subject = 0, "", None
    for match in _VALUE.finditer(shape):
        before = shape[end : match.start()]
        end = match.end()
        phase = "" if _TRAINING.search(before) else phase
        phase = next(filter(names_evaluation, _EVALUATION_WORD.findall(before)), phase)
        name = _name_of(match, before[-_LONGEST_NAME:], shape[: match.start()][-_LONGEST_NAME:])
        if subject and _PREDICATE.fullmatch(before):
            name = _name_in(subject["name"].split(" "))
        if subject := _SUBJECT.search(before[-_LONGEST_NAME:]):  # `loss at step 5: 2.5`
            counted = subject["counted"] or "".join(re.findall(r"^ (\w+)", shape[end:]))
            name = counted if quantity_of(counted) in (STEP, EPOCH) else None
        if name is None:
            continue
        if phase and quantity_of(name) == LOSS and not _TRAINING.search(name):
            name = f"{phase} {name}"
        fields.append(Field(name, *match.span("value")))
        if match["total"] and quantity_of(name) == STEP:
            fields.append(Field(COUNTER_TOTAL, *match.span("total")))
    return fields


def _name_of(value: re.Match[str], before: str, line_before: str) -> str | None:
    if (value["unit"] or "").startswith((".", " *")):  # a file's name, or code in a traceback
        return None
    if value["total"] and _DATE_AFTER.match(value.string, value.end()):
        return None
    if value["total"] and (_BAR_BEFORE.search(line_before) or _BAR_AFTER.match(value.string, value.end())):
        return BAR
    named = _NAME_BEFORE.search(before)
    name = _name_in(re.sub(r" (is|was)$", "", named["phrase"]).split(" ")) if named else None
    is_whole = value["value"].replace(",", "").isdigit() and not value["unit"]
    if named and name and quantity_of(name) == STEP and (not is_whole or named["note"] in ("s", "ms")):
        return f"{name} time"
    if name and name.lower() == "train" and is_whole and not value["total"]:  # timm: `Train: 3 [ 50/1251`
        return EPOCH
    is_counter = value["total"] and is_whole and _COUNTER_BEFORE.search(line_before)
    return COUNTER if is_counter and not (name and quantity_of(name) in (STEP, EPOCH)) else name


def _name_in(words: list[str]) -> str:
    """The last words of a phrase that make a name."""
    for length in (3, 2, 1):
        name = " ".join(words[-length:])
        meaning = meaning_of(name)
        if meaning and meaning.preference < GUESS and meaning.quantity in (*QUANTITIES, EPOCH):
            previous = words[-length - 1] if len(words) > length else None
            is_qualified = previous and (
                _QUALIFIER.fullmatch(previous) or (name.lower() == LOSS and not _FILLER.fullmatch(previous))
            )
            if not is_qualified:
                return name
            break
    kept = words[-3:]
    while len(kept) > 1 and any(map(_FILLER.fullmatch, kept[:-1])):
        kept.pop(0)
    return " ".join(kept)
