"""The sentences that say where two runs part."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from gradtool.comparison.layers import DIFFERENT
from gradtool.comparison.pair import PairResult
from gradtool.comparison.parting import Parting, What, cause_of_factor, is_same_factor
from gradtool.names import abridged, counted, some_of
from gradtool.report.text import number
from gradtool.report.wording.phrases import Words, joined
from gradtool.runs.run import Run
from gradtool.runs.settings import Setting

_PLACES = {
    What.WEIGHTS: "the starting weights",
    What.BATCH: "the batch",
    What.FORWARD: "the forward pass",
    What.LOSS: "the loss",
    What.GRADIENT: "the gradient",
    What.UPDATE: "the update",
}
_SIGNALS = {"grad_norm": "gradient norm", "lr": "learning rate"}
# By the cause of a factor: the settings that show it, and what to try.
_FACTORS = {
    "ranks": ({"ranks": "{} ranks"}, "Average over the ranks, and do not sum."),
    "accumulation": (
        {"accumulation": "{} micro-batches in a step"},
        "Divide each micro-batch's loss by their number, and only once.",
    ),
    "ranks and accumulation": (
        {"ranks": "{} ranks", "accumulation": "{} micro-batches in a step"},
        "Average over the ranks and over the micro-batches, once each.",
    ),
    "loss_scale": (
        {"loss_scale": "a loss scale of {:g}"},
        "Call scaler.unscale_ or scaler.step, once in a step.",
    ),
    "batch_size": ({"batch_size": "{} samples in a step"}, "Check whether the loss is a mean or a sum."),
}
_IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")  # of an optimizer, which only round


def _figures(values: Sequence[float]) -> list[str]:
    """With the digits that tell them apart."""
    digits = next((digits for digits in range(3, 10) if len({number(one, digits) for one in values}) > 1), 3)
    return [number(one, digits) for one in values]


def _factor(factor: float) -> str:
    """Of 1 or more."""
    return (
        _figures([factor, 1])[0] if factor < 1.05 else f"{factor:.2f}" if factor < 100 else f"{factor:,.0f}"
    )


class PairWords:
    def __init__(self, names: Sequence[str], runs: Sequence[Run], result: PairResult) -> None:
        self._names, self._runs, self._result = names, runs, result
        self._settings = [run.settings for run in runs]
        self._unit = runs[0].logging.unit

    def headline(self) -> str:
        result, parting = self._result, self._result.parting
        if parting is None:
            return self._agreement()
        if parting.is_of_curves:
            return f"They part at {self._unit} {parting.step}, in {self._curve(parting)}."
        start = (
            f"They part at {self._unit} {parting.step}, in {_PLACES[parting.what]}: {self._detail(parting)}."
        )
        has_weights = all(run.settings for run in self._runs)
        has_loss = all(run.loss for run in self._runs)
        agreeing = {
            What.FORWARD: "Weights and batch agree.",
            What.LOSS: "Weights and batch agree.",
            What.GRADIENT: "Weights and loss agree." if has_loss else "The weights agree.",
            What.UPDATE: "The gradients agree.",
        }
        return joined([start, agreeing.get(parting.what) if has_weights and result.precision else None])

    def _agreement(self) -> str:
        result = self._result
        extent = f"over the {counted(result.steps, self._unit)} that both have"
        if result.precision is None:
            return f"Their curves agree to within noise, {extent}."
        if not result.noise:
            return f"They agree exactly, {extent}."
        return f"They differ only by {result.precision} rounding, {extent}."

    def _in_each(self, values: Sequence[object]) -> str:
        return f"{values[0]} in {self._names[0]} and {values[1]} in {self._names[1]}"

    def _times(self, factor: float) -> str:
        if 0 < factor < 1:
            return f"{_factor(1 / factor)} times as large in {self._names[0]}"
        return f"{_factor(factor)} times as large in {self._names[1]}"

    def _curve(self, parting: Parting) -> str:
        name = _SIGNALS.get(str(parting.name), parting.name)
        if parting.rates:
            return f"the {name}: it is {self._in_each(_figures(parting.rates))}"
        if parting.factor:
            return f"the {name}: from there it is {self._times(parting.factor)}"
        return f"the {name}: it ends at {self._in_each(_figures(parting.values or ()))}"

    def _detail(self, parting: Parting) -> str:
        sizes = self._in_each(_figures(parting.values)) if parting.values else ""
        match parting.what:
            case What.WEIGHTS if any(parting.only_in):
                return " and ".join(self._extra_weights(parting))
            case What.WEIGHTS:
                others = f", the first of {parting.count:,} among {parting.total:,} tensors" * (
                    parting.count > 1
                )
                return f"{parting.name} differs{others}, by about {number(parting.distance, 2)} of its norm"
            case What.BATCH if parting.values and parting.values[0] != parting.values[1]:
                return f"its samples number {self._in_each(parting.values)}"
            case What.BATCH:
                return f"{parting.name} has other values"
            case What.FORWARD:
                module = f"{parting.name or 'the model'} ({parting.module_type})"
                return f"the output of {module} has a root mean square of {sizes}"
            case What.LOSS:
                return f"it is {self._times(parting.factor) if parting.factor else sizes}"
            case What.UPDATE if not parting.total:
                return f"the learning rate is {self._in_each(_figures(parting.rates or ()))}"
        if parting.name is None:
            return f"every tensor's is {self._times(parting.factor or 1)}"
        among = f"{parting.count:,} of {parting.total:,} tensors"
        if parting.factor and parting.count > 1:
            return f"that of {among}, such as {parting.name}, is {self._times(parting.factor)}"
        return f"that of {parting.name} has a norm of {sizes}" + f"; {among} differ" * (parting.count > 1)

    def _extra_weights(self, parting: Parting) -> Iterator[str]:
        for name, weights in zip(self._names, parting.only_in, strict=True):
            yield from [f"only {name} has {abridged(weights)}"] * bool(weights)

    def explanation(self) -> Words:
        """What the settings show of its cause."""
        parting = self._result.parting
        if parting is None:
            return Words("")
        resumed = self._resumed(parting.step)
        words = self._of_factor(parting) or self._of_kind(parting, is_resumed=bool(resumed))
        return Words(joined([resumed, words.evidence]), words.advice)

    def _resumed(self, step: int) -> str | None:
        steps = step, step - self._result.shift
        starts = [int(run.axis[0]) + self._result.shift * at for at, run in enumerate(self._runs)]
        for name, run, own, start in zip(self._names, self._runs, steps, starts, strict=True):
            if own in run.resumed_at or (step == start > min(starts) + 1 and self._result.precision):
                return f"{name} was resumed at that {self._unit}."
        return None

    def _of_factor(self, parting: Parting) -> Words | None:
        if parting.rates or not (cause := cause_of_factor(parting.factor, *self._settings)):
            return None
        phrases, advice = _FACTORS[cause]
        facts = []
        for name, settings in zip(self._names, self._settings, strict=True):
            if held := [
                text.format(settings[key]) for key, text in phrases.items() if settings.get(key, 1) != 1
            ]:
                facts.append(f"{name} has {' and '.join(held)}.")
        is_too_small = cause == "ranks" and (parting.factor or 1) != 1 and self._has_divided_twice(parting)
        return Words(
            joined(facts),
            "DDP and FSDP average over the ranks already; do not divide again." if is_too_small else advice,
        )

    def _has_divided_twice(self, parting: Parting) -> bool:
        first, second = (float(settings.get("ranks") or 1) for settings in self._settings)
        return math.log(parting.factor or 1) * math.log(second / first) < 0

    def _differing(self, *names: str) -> str:
        first, second = self._settings
        pairs = ((name, first.get(name), second.get(name)) for name in names)
        return joined(
            f"{name} is {self._in_each([_shown(a), _shown(b)])}."
            for name, a, b in pairs
            if a != b and first and second
        )

    def _of_kind(self, parting: Parting, *, is_resumed: bool) -> Words:
        split = self._differing("accumulation", "ranks")
        if any(parting.only_in):
            facts = "" if parting.what is What.WEIGHTS else f"{' and '.join(self._extra_weights(parting))}."
            return Words(
                facts[:1].upper() + facts[1:],
                "Check that both build the same model, with the same weights tied.",
            )
        match parting.what:
            case _ if parting.is_of_curves and not parting.rates:
                return Words(
                    "",
                    None if self._result.precision else "Record both with `gradtool run`, to find the cause.",
                )
            case What.WEIGHTS if is_resumed:
                return Words(
                    "", "Load the checkpoint with strict=True, and save it in the dtype that is trained."
                )
            case What.BATCH if is_resumed:
                return Words("", "Save the place in the data and the RNG states, and load them.")
            case What.WEIGHTS | What.BATCH if seeds := self._differing("seed"):
                return Words(
                    f"They have different seeds: {seeds}",
                    "Set one seed in both, to compare them step by step.",
                )
            case What.WEIGHTS:
                return Words(
                    "They start as if from different seeds or checkpoints.", "Start both from the same ones."
                )
            case What.BATCH:
                return Words(
                    self._differing("batch_size") and split,
                    "Give both the same samples in each step, prepared alike.",
                )
            case What.FORWARD if "Dropout" in str(parting.module_type):
                advice = "Check that both are in training mode, and turn dropout off if its masks differ."
                return Words(self._differing("seed") or split, advice)
            case What.FORWARD:
                advice = (
                    "Compare the code, settings, mode and masks of that module and of those just before it."
                )
                return Words(split, advice + " Batch norm sees only its own part of a batch." * bool(split))
            case What.LOSS if split:
                return Words(
                    split, "Divide by the tokens or samples of the whole step, and not by those of each part."
                )
            case What.LOSS:
                return Words("", "Compare the loss functions, their masks and their reductions.")
            case What.GRADIENT if parting.values and not math.isfinite(sum(parting.values)):
                return Words(
                    self._differing("compute_dtype", "loss_scale"), "Run `gradtool diagnose` on that run."
                )
            case What.GRADIENT:
                return Words(
                    split,
                    "Look for a detach, a frozen weight, or gradients that are not cleared or not reduced.",
                )
        return self._of_update(parting, is_resumed=is_resumed)

    def _of_update(self, parting: Parting, *, is_resumed: bool) -> Words:
        names = dict.fromkeys(
            name for settings in self._settings for name in settings if name.startswith("optimizer")
        )
        facts = self._differing(
            *(name for name in names if not name.endswith(_IMPLEMENTATIONS)), "clip", "scheduler"
        )
        if parting.rates and parting.total:
            is_ratio = parting.rates[0] and is_same_factor(
                parting.factor, parting.rates[1] / parting.rates[0]
            )
            ratio = "That is the ratio of the learning rates: it" if is_ratio else "The learning rate"
            facts = joined([f"{ratio} is {self._in_each(_figures(parting.rates))}.", facts])
        if is_resumed:
            return Words(facts, "Save and load the state of the optimizer and of the scheduler.")
        if parting.rates:
            return Words(
                facts, "Compare the learning rates, the schedules, and where the scheduler is stepped."
            )
        return Words(facts, "Compare the optimizers, the clipping, and any code that changes the weights.")

    def notes(self) -> Iterator[str]:
        """On the curves and the layers, which can be compared whatever made the runs part."""
        result = self._result
        if result.shift:
            own, (first, second) = self._runs[1].axis[0], self._names
            yield f"Step {own} of {second} is taken for step {own + result.shift} of {first}."
        if result.drifted_at is not None and not result.parting:
            yield f"From step {result.drifted_at} on, rounding has grown enough to hide all but a gross difference."
        if result.curves and result.curves != result.parting:
            yield f"Their curves part at {self._unit} {result.curves.step}, in {self._curve(result.curves)}."
        elif result.parting and not result.curves:
            yield "Their curves agree to within noise."
        if result.parting and result.layers:
            unlike = [layer.name for layer in result.layers if layer.spread > DIFFERENT]
            yield (
                f"The typical gradient or update is over {DIFFERENT} times as large in one run, in {some_of(unlike)}."
                if unlike
                else f"Each layer's typical gradient and update agree to within a factor of {DIFFERENT}."
            )


def _shown(value: Setting) -> str:
    return "not set" if value is None else str(value)
