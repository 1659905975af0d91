"""Describes the origin of a NaN or Inf: for the message during a run, for `explain` and for `diagnose`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields

from gradtool.messages import indented
from gradtool.names import counted, some_of
from gradtool.report.causes import CAUSES, OBSTACLES
from gradtool.runs.incidents import BAD_STATE, Code, Incident, Operand, Origin

_PASSES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
}
_ACTIONS = {
    "warn": "Training goes on.",
    "skip": "This update is skipped.",
    "stop": "Training stops here, with the weights as they were before this step.",
    "spoiled": "Training stops here. The weights are nonfinite: they were too large to back up before the update.",
    "dropped": "The script skipped this batch, and goes on.",
    "undone": "The script has since restored finite weights.",
    "exit": "The script ended before this step's update.",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation(Origin):
    """The origin of a NaN or Inf, which prints as a report."""

    def __repr__(self) -> str:
        return indented(headline(self), *_body(self))


def explanation_of(origin: Origin) -> Explanation:
    return Explanation(**{field.name: getattr(origin, field.name) for field in fields(origin)})


def alarm_lines(
    incident: Incident, folder: str, *, is_follow_up: bool = False, is_fatal: bool = False
) -> list[str]:
    """The message for a nonfinite step during a run.

    `is_follow_up` is for the replay of a step that was announced earlier, and `is_fatal` for a NaN that enters the
    weights.
    """
    origin, rank = incident.origin, "" if incident.rank is None else f", rank {incident.rank}"
    if origin is None:
        head = f"the {incident.kind} turned nonfinite again. From now on, only the journal records that."
        return [f"step {incident.step}{rank}: {head}"]
    if is_follow_up:
        return [f"replayed step {incident.step}{rank}: {headline(origin)}", *_body(origin)]
    saved = incident.batch and f"Its batch is in {shown_path(os.path.join(folder, incident.batch))}."
    action = "Training goes on." if incident.kind == BAD_STATE else _ACTIONS[incident.action]
    if is_fatal and incident.action == "warn":
        action = "The update makes the weights nonfinite. Training goes on, but the run is lost."
    closing = " ".join(filter(None, [saved, action]))
    return [f"step {incident.step}{rank}: {headline(origin)}", *_body(origin), closing]


def _body(origin: Origin) -> list[str]:
    fix = advice(origin)
    return [*code_lines(origin), *evidence(origin), *([f"Try: {fix}"] if fix else [])]


def shown_path(path: str) -> str:
    """Shortens a path: relative to site-packages for a library, or else to the current folder if it is inside."""
    if match := re.search(r"/(?:site|dist)-packages/(.*)", path):
        return match[1]
    try:
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:  # the current folder has been removed
        return path


def headline(origin: Origin) -> str:
    value = origin.value or "NaN or Inf"
    # A child of a Sequential has only a number for its name.
    named = f"module {origin.module}" if origin.module and origin.module.isdigit() else origin.module
    module = named or (origin.module_type and f"the forward of {origin.module_type}")
    if origin.cause in ("buffer", "unfilled_buffer"):
        return f"{value} in the buffer {origin.name}"
    if origin.cause == "moments":
        return f"{value} in the optimizer's state, in {origin.name}"
    if origin.phase == "weights":
        return f"{value} in the weight {origin.name}" if origin.name else f"{value} in a weight"
    if origin.phase == "input":
        receiver = f" of {named or origin.module_type}" if module and not origin.op else ""
        where = f", in the argument {origin.name}{receiver}" if origin.name else ""
        return f"{value} in the batch{where}" + (f", made by {origin.op}" if origin.op else "")
    if not origin.is_located:
        symptom = "loss" if origin.phase == "forward" else "gradients"
        return f"{value} in the {symptom}" + ", and it did not reproduce" * (origin.reproduced is False)
    places = [_PASSES[origin.phase], origin.op, origin.name if origin.phase == "optimizer" else module]
    return f"{value} born in " + ", in ".join(filter(None, places))


def code_lines(origin: Origin) -> Iterator[str]:
    if origin.file and origin.line:
        yield quoted(Code(origin.file, origin.line, origin.code or ""))
    yield from map(quoted, filter(None, (origin.library, origin.backward)))


def quoted(code: Code) -> str:
    return f"{shown_path(code.file)}:{code.line}  {code.code}".rstrip()


def evidence(origin: Origin) -> Iterator[str]:
    """Yields the sentences that explain an origin: what a replay showed, and what the inputs held."""
    if origin.obstacle:
        yield OBSTACLES.get(origin.obstacle, "A replay could not find the origin.")
        yield from filter(None, [origin.error])
    elif origin.reproduced is False:
        yield "A replay with the same batch, weights and RNG state was finite."
    meaning = CAUSES[origin.cause].meaning if origin.cause in CAUSES else None
    if inputs := _inputs_sentence(origin):
        yield f"{inputs}{_in_samples(origin.samples)}" + (f": {meaning}." if meaning else ".")
    elif meaning:
        yield f"{meaning[0].upper()}{meaning[1:]}."
    if origin.then and origin.then_op:
        yield f"It became NaN in {origin.then_op}, at {quoted(origin.then)}"


def advice(origin: Origin) -> str | None:
    if origin.cause in CAUSES:
        return CAUSES[origin.cause].fix
    if origin.reproduced is False and not origin.obstacle:
        return (
            "Suspect the hardware or a nondeterministic kernel. Run on another device, or with "
            "torch.use_deterministic_algorithms(True). It may also be a setting that the loop changes after the "
            "forward pass, which a replay does not see."
        )
    return {
        "input": "Check that sample in the data, and its preprocessing.",
        "weights": "Check how the weight is initialised or loaded (to_empty sets no values), and what writes to it.",
    }.get(origin.phase)


def may_be_caused_by_growth(origin: Origin) -> bool:
    """Whether exploding weights alone could explain the NaN, with no bug in the code or the data."""
    return origin.phase != "input" and (origin.cause is None or origin.cause.endswith("overflow"))


def _in_samples(samples: tuple[int, ...]) -> str:
    if not samples:
        return ""
    return f", all in sample {samples[0]}" if len(samples) == 1 else f", in samples {some_of(samples, 8)}"


def _inputs_sentence(origin: Origin) -> str | None:
    inputs = origin.inputs
    if not inputs:
        return None
    first = inputs[0]
    if origin.cause == "all_masked":
        return f"Its input {list(first.shape)} is -inf throughout {counted(origin.count or 0, 'row')}"
    if origin.cause == "labels_ignored":
        return f"The mean over {list(inputs[-1].shape)} labels is 0 / 0"
    if origin.phase == "optimizer" and origin.name:
        others = counted((origin.count or 1) - 1, "other tensor")
        likewise = f", as do {others}" if (origin.count or 1) > 1 else ""
        gradient = "all zero" if origin.cause == "zero_gradient" else "finite"
        contents = f"{_nonfinite_text(first)} among {_shape_text(first)}"
        return f"Its gradient was {gradient}. It now holds {contents}{likewise}"
    if origin.op is None:
        sentence = f"It holds {_nonfinite_text(first)} among {_shape_text(first)}"
        return sentence + "".join(
            f". The batch's {_shape_text(operand)} {_values_text(operand)}" for operand in inputs[1:]
        )
    tensors = [
        operand
        for operand in inputs[:4]
        if operand.shape or operand.min is not None or _nonfinite_text(operand)
    ]
    described = [f"{_shape_text(operand)} {_values_text(operand)}".strip() for operand in tensors]
    if not any(map(_values_text, tensors)):
        return None
    if len(tensors) > 1:
        return f"Of its inputs, {'; '.join(described)}"
    if not tensors[0].shape:
        return f"Its input, {_shape_text(tensors[0])}, {_values_text(tensors[0])}"
    return f"Its input {described[0]}"


def _shape_text(operand: Operand) -> str:
    if operand.dtype in ("int", "float"):
        return "a Python number"
    shape = str(list(operand.shape)) if operand.shape else "a scalar tensor"
    return shape if operand.dtype == "float32" else f"{shape} {operand.dtype}"


def _nonfinite_text(operand: Operand) -> str:
    counts = {"NaN": operand.nan, "inf": operand.posinf, "-inf": operand.neginf}
    return " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _values_text(operand: Operand) -> str:
    if 0 in operand.shape:
        return "is empty"
    if nonfinite := _nonfinite_text(operand):
        return f"holds {nonfinite}" if operand.shape else f"is {nonfinite.removeprefix('1 ')}"
    if operand.min is None:
        return ""
    if operand.min == operand.max:
        return f"is {_number(operand.min)}" + " throughout" * any(size > 1 for size in operand.shape)
    span = f"{_number(operand.min)} to {_number(operand.max or 0)}"
    if not operand.values:
        return f"ranges from {span}"
    failing = " to ".join(map(_number, operand.values))
    return f"ranges from {span}" if failing == span else f"is {failing} where it failed (overall {span})"


def _number(value: float) -> str:
    """Formats a number, with enough digits to show one that rounding has pushed just past 1."""
    return f"{value:.{9 if 0 < abs(abs(value) - 1) < 1e-3 else 4}g}"
