"""Parses a job's printed output: lines of named numbers, and space- or pipe-separated tables, among other text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from gradtool.logs.columns import CORE_SIGNALS, EVALUATING, EVALUATION, SIGNALS, quantity_of
from gradtool.logs.endings import EndingFinder, kind_of_ending, nan_warning_in
from gradtool.logs.formats.cells import TableBuilder, is_number
from gradtool.logs.formats.printed_names import COUNTS, NUMBER, RANK_PREFIX, RESUMING, names_between

_HINT = (
    r"loss|train|norm|step|iter|epoch|episode|lr|learning|scale|batch|nll|mse|xent|entropy|cost|err|trl|l_|\u635f"
    r"|rew|return|\d/ *\d"
)
_LONGEST_LINE = 20_000
_EVERY_LINE_UNTIL = 2000  # later lines are parsed only if they match _HINT
_MOST_TEMPLATES = 50_000
_COMPILED_AFTER = 200  # a template gets its own regex after this many lines
_EVALUATION_HEADING = re.compile(rf"(?i)\W*(\w+ )?({EVALUATING})( [a-z]+)?\W*")
_FINITE = r"(-?\d+(?:\.\d+|)(?:[eE][-+]?\d+|))"  # an empty branch matches faster than `?`


@dataclass
class _Template:
    """The shared form of lines that differ only in their numbers."""

    names: tuple[str, ...]
    is_plain: bool  # the lines announce no restart, ending or NaN
    rows: list[int] = field(default_factory=list)
    pattern: re.Pattern[str] | None = None


_UNKNOWN = _Template((), False)


def read_text(builder: TableBuilder, lines: Iterator[str]) -> None:
    reader, row, line = _Reader(builder), 0, ""
    template = _UNKNOWN
    for row, text in enumerate(lines, 1):
        # Most lines are like the one before, and one match reads those several times faster.
        if template.pattern and (found := template.pattern.fullmatch(text)):
            builder.add(row, template.names, found.groups())
            template.rows.append(row)
            line = text
        elif text.strip():
            template = reader.read(row, text[:_LONGEST_LINE], line) or _UNKNOWN
            line = text
    if nan_warning_in(line) and "skip" not in line.lower() and not reader.is_row:
        builder.table.endings.append((row, "nonfinite", line))


class _Reader:
    """The slow path: parses a line that does not match the previous line's template."""

    def __init__(self, builder: TableBuilder) -> None:
        self.builder, self.table = builder, builder.table
        self.is_row = False  # whether the last line parsed here was a row of metrics
        self._hint = re.compile("|".join([_HINT, *(re.escape(name.lower()) for name in builder.requested)]))
        self._templates: dict[tuple[str, ...], _Template] = {}
        self._header: tuple[str, ...] = ()
        self._endings = EndingFinder(self.table)
        self._endings_before_bar = 0

    def read(self, row: int, line: str, previous: str) -> _Template | None:
        """Parses a line. Returns its template if that has a regex for the fast path."""
        self.is_row = False
        # tqdm draws its bar once more while the job dies.
        if "%|" in line and len(self.table.endings) > self._endings_before_bar:
            self._endings_before_bar = len(self.table.endings)
            return None
        if self._header and self._read_cells(row, line):
            return None
        lowered, template = line.lower(), None
        # W&B ends a job with a summary of every metric's last value.
        if (row < _EVERY_LINE_UNTIL or self._hint.search(lowered)) and "wandb: " not in line:
            parts = NUMBER.split(RANK_PREFIX.sub(r"\1 ", line) if "rank" in lowered or "[d" in line else line)
            texts, numbers = tuple(parts[::2]), parts[1::2]
            template = self._templates.get(texts) or self._new_template(texts, line)
            may_warn = "nan" in lowered or "inf" in lowered or "finite" in lowered
            warning = nan_warning_in(line) if may_warn else None
            self.is_row = not warning or _is_row_with_nan(template.names, warning)
            if not line.endswith("\n") and _is_cut(parts, previous) and template.names[-1]:
                self.table.add_notice(f"line {row} is cut short, so its {template.names[-1]!r} is skipped")
                numbers[-1] = ""
            if self.is_row and not _is_evaluation(previous, line, template.names):
                self.builder.add(row, template.names, numbers)
            elif warning and not kind_of_ending(line):
                self.table.nan_warnings.append((row, warning))
            template.rows.append(row)
            if len(template.rows) == _COMPILED_AFTER and template.is_plain and any(template.names):
                template.pattern = _pattern_of(texts)
        if RESUMING.search(line, 0, 300):
            self.table.restarts.append(row)
        self._endings.read(row, line, previous)
        if template and not template.names and (header := self._header_in(line)):
            self._header = header
        return template if template and template.pattern else None

    def _new_template(self, texts: tuple[str, ...], line: str) -> _Template:
        if len(self._templates) >= _MOST_TEMPLATES:
            self._templates.clear()
        names = names_between(texts, self.builder.requested)
        is_plain = not (RESUMING.search(line, 0, 300) or kind_of_ending(line.replace("nan", "") + " nan"))
        template = self._templates[texts] = _Template(names, is_plain and not nan_warning_in(line))
        if any(quantity_of(name) in (*CORE_SIGNALS, EVALUATION) for name in names):
            self.table.sample_lines.append((line, template.rows))
        return template

    def _header_in(self, line: str) -> tuple[str, ...]:
        """The column names, if the line is the header of a printed table."""
        line = line.strip("#| \t\n")
        for gap in (r"\s*[|\u2502\u2503]\s*", r"\s\s+|\t", r"\s+"):
            names = tuple(re.split(gap, line))
            kinds = {"loss" if name in self.builder.requested else quantity_of(name) for name in names}
            if len(names) > 1 and kinds.intersection(SIGNALS) and (kinds.intersection(COUNTS) or "|" in line):
                self.table.sample_lines.append((line, []))
                return names
        return ()

    def _read_cells(self, row: int, line: str) -> bool:
        """Reads a line as a row below the last header, if it is one. A progress bar may follow the cells."""
        line = re.sub(r": +\d+%.*", "", line)
        cells = re.split(r"[\s|\u2502]+", line.strip("|\u2502 \t\n"))
        if len(cells) != len(self._header) and "|" in line:
            cells = line.strip().strip("|").split("|")
        cells = [cell.partition("/")[0] for cell in cells]  # `3/100` is epoch 3
        numbers = [name for name, cell in zip(self._header, cells, strict=False) if is_number(cell)]
        lacks_count = any(quantity_of(name) in COUNTS and name not in numbers for name in self._header)
        if len(cells) != len(self._header) or 2 * len(numbers) <= len(cells) or lacks_count:
            return False
        self.builder.add(row, self._header, cells)
        return True


def _is_row_with_nan(names: tuple[str, ...], warned: str) -> bool:
    """Whether a line such as `step 5 loss is nan` is a row of metrics, though it reads like a warning."""
    known = [quantity for name in names if (quantity := quantity_of(name)) in (*SIGNALS, *COUNTS)]
    return warned in known and len(known) > 1


def _is_evaluation(previous: str, line: str, names: tuple[str, ...]) -> bool:
    """Whether metrics with no counter come right below a heading such as `Validating...`."""
    is_below = _EVALUATION_HEADING.fullmatch(previous) and "train" not in line.lower()
    return bool(is_below) and not any(quantity_of(name) in COUNTS for name in names)


def _is_cut(parts: list[str], previous: str) -> bool:
    """Whether a line's last number is cut off: printed numbers keep their width, but it is shorter than above."""
    if len(parts) < 3 or not re.fullmatch(r"[eE][+-]?|[.,]?", parts[-1]) or parts[-2][-1].isalpha():
        return False
    above = NUMBER.split(RANK_PREFIX.sub(r"\1 ", previous))[len(parts) - 2 :][:1]
    return bool(parts[-1]) or len(parts[-2]) < len("".join(above))


def _pattern_of(texts: tuple[str, ...]) -> re.Pattern[str]:
    escaped = [re.sub(r"(?i)(rank|default)\\ $", r"\1[ _]?", re.escape(text)) for text in texts]
    return re.compile(_FINITE.join(escaped), re.ASCII)
