"""The sentences that say where two runs first differ."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from gradtool.comparison.layers import NOTABLE_RATIO
from gradtool.comparison.pair import PairResult
from gradtool.comparison.parting import Parting, What
from gradtool.names import abridged, counted
from gradtool.report.text import number, shape_text
from gradtool.runs.run import Run

_PLACES = {
    What.WEIGHTS: "the starting weights",
    What.BATCH: "the batch",
    What.FORWARD: "the forward pass",
    What.LOSS: "the loss",
    What.GRADIENT: "the gradient",
    What.UPDATE: "the update",
}
_SIGNALS = {"grad_norm": "gradient norm", "lr": "learning rate"}


def distinct_numbers(values: Sequence[float]) -> list[str]:
    """Formats numbers with enough digits to tell them apart."""
    digits = next(
        (digits for digits in range(3, 10) if len({number(value, digits) for value in values}) > 1), 3
    )
    return [number(value, digits) for value in values]


def _factor(factor: float) -> str:
    if factor < 1.05:
        return distinct_numbers([factor, 1])[0]
    return f"{factor:.2f}" if factor < 100 else f"{factor:,.0f}"


class PairPhrases:
    """The base of the classes that describe a comparison: phrases that name the two runs."""

    def __init__(self, names: Sequence[str], runs: Sequence[Run], result: PairResult) -> None:
        self._names, self._runs, self._result = [f"run {name}" for name in names], runs, result
        self._settings = [run.settings for run in runs]
        self._unit = runs[0].logging.unit

    def _in_each(self, values: Sequence[object]) -> str:
        return f"{values[0]} in {self._names[0]} and {values[1]} in {self._names[1]}"

    def _extra_weights(self, parting: Parting) -> Iterator[str]:
        for name, weights in zip(self._names, parting.only_in, strict=True):
            if weights:
                yield f"only {name} has {abridged(weights)}"


class PairWords(PairPhrases):
    """The headline of a comparison, and its notes."""

    def headline(self) -> str:
        parting = self._result.parting
        if parting is None:
            return self._agreement()
        start = f"The runs first differ at {self._unit} {parting.step}"
        if parting.is_from_curves:
            return f"{start}, in {self._curve(parting)}."
        sentence = f"{start}, in {_PLACES[parting.what]}: {self._detail(parting)}."
        if parting.what is What.UPDATE:
            return f"{sentence} The gradients agree up to there."
        if parting.what is What.BATCH or not parting.agreeing:
            return sentence
        agreeing = " and the ".join(what.value for what in parting.agreeing)
        return f"{sentence} The {agreeing} {'agree' if What.WEIGHTS in parting.agreeing else 'agrees'}."

    def _agreement(self) -> str:
        result = self._result
        kept = "recorded" if result.precision else "logged"
        extent = f"over the {counted(result.steps, self._unit)} that both have {kept}"
        if result.precision is None:
            return f"The curves agree to within noise, {extent}."
        if not result.noise:
            return f"The runs agree exactly, {extent}."
        return f"The runs differ only by {result.precision} rounding, {extent}."

    def _times(self, factor: float) -> str:
        if 0 < factor < 1:
            return f"{_factor(1 / factor)} times as large in {self._names[0]}"
        return f"{_factor(factor)} times as large in {self._names[1]}"

    def _curve(self, parting: Parting) -> str:
        name = _SIGNALS.get(str(parting.name), parting.name)
        if parting.rates:
            return f"the {name}: it is {self._in_each(distinct_numbers(parting.rates))}"
        if parting.factor:
            return f"the {name}: from then on it is {self._times(parting.factor)}"
        values = self._in_each(distinct_numbers(parting.values or ()))
        return f"the {name}: at {self._unit} {parting.values_step} it is {values}"

    def _detail(self, parting: Parting) -> str:
        sizes = self._in_each(distinct_numbers(parting.values)) if parting.values else ""
        among = f"{parting.count:,} of {parting.total:,} tensors"
        others = f"; {among} differ" if parting.count > 1 else ""
        match parting.what:
            case What.WEIGHTS if any(parting.only_in):
                return " and ".join(self._extra_weights(parting))
            case What.WEIGHTS if parting.shapes:
                return f"{parting.name} has the shape {self._in_each(list(map(shape_text, parting.shapes)))}"
            case What.WEIGHTS if not math.isfinite(sum(parting.values or ())):
                return f"{parting.name} has a norm of {sizes}"
            case What.WEIGHTS:
                return f"{parting.name} differs by about {number(parting.distance, 2)} times its norm{others}"
            case What.BATCH if parting.values and parting.values[0] != parting.values[1]:
                return f"the number of samples is {self._in_each(parting.values)}"
            case What.BATCH:
                return f"{parting.name} has different values"
            case What.FORWARD:
                module = f"{parting.name or 'the model'} ({parting.module_type})"
                return f"the output of {module} has a root mean square of {sizes}"
            case What.LOSS:
                return f"it is {self._times(parting.factor) if parting.factor else sizes}"
            case What.UPDATE if not parting.total:
                return f"the learning rate is {self._in_each(distinct_numbers(parting.rates or ()))}"
            case What.UPDATE if parting.shows_weight_norms:
                return (
                    f"the update is equally large in both, but leaves {parting.name} with a norm of {sizes}"
                )
        if parting.name is None:
            return f"every tensor's {parting.what.value} is {self._times(parting.factor or 1)}"
        if parting.factor and parting.count > 1:
            return f"the {parting.what.value} of {among}, such as {parting.name}, is {self._times(parting.factor)}"
        return f"the {parting.what.value} of {parting.name} has a norm of {sizes}{others}"

    def notes(self) -> Iterator[str]:
        """Yields notes on the step numbering, the curves and the layers, whatever the first difference is."""
        result = self._result
        if result.shift:
            step = max(self._runs[0].axis[0], self._runs[1].axis[0] + result.shift)
            steps = self._in_each([f"step {step}", f"step {step - result.shift}"])
            yield f"The runs number their steps differently: {steps} match. This report uses the first run's numbers."
        if result.drifted_at is not None and not result.parting:
            yield f"From step {result.drifted_at} on, rounding errors are large enough to hide a small difference."
        if (curves := result.curves) and not result.parting:
            yield f"Rounding errors alone separate the curves at step {curves.step}, in {self._curve(curves)}."
        elif curves and result.parting and (result.parting.rates or not result.parting.is_from_curves):
            yield f"The curves separate at {self._unit} {curves.step}, in {self._curve(curves)}."
        elif result.parting and not curves:
            yield "The curves agree to within noise."
        known = [layer for layer in result.layers if None not in layer.gradient]
        if result.parting and (differing := sum(layer.spread > NOTABLE_RATIO for layer in known)):
            layers = f"{differing:,} of {counted(len(known), 'layer')}"
            yield f"In {layers}, the median gradient or update differs by more than a factor of {NOTABLE_RATIO}."
        elif result.parting and known:
            yield f"Each layer's median gradient and update agree to within a factor of {NOTABLE_RATIO}."
