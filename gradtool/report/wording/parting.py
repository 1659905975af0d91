"""The sentences that say where two runs part."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from gradtool.comparison.layers import DIFFERENT
from gradtool.comparison.pair import PairResult
from gradtool.comparison.parting import Parting, What
from gradtool.names import abridged, counted
from gradtool.report.text import number, shape_text
from gradtool.report.wording.phrases import joined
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


def figures_apart(values: Sequence[float]) -> list[str]:
    """With the digits that tell them apart."""
    digits = next((digits for digits in range(3, 10) if len({number(one, digits) for one in values}) > 1), 3)
    return [number(one, digits) for one in values]


def _factor(factor: float) -> str:
    """Of 1 or more."""
    return (
        figures_apart([factor, 1])[0]
        if factor < 1.05
        else f"{factor:.2f}"
        if factor < 100
        else f"{factor:,.0f}"
    )


class PairPhrases:
    """Phrases that name the two runs."""

    def __init__(self, names: Sequence[str], runs: Sequence[Run], result: PairResult) -> None:
        self._names, self._runs, self._result = names, runs, result
        self._settings = [run.settings for run in runs]
        self._unit = runs[0].logging.unit

    def _in_each(self, values: Sequence[object]) -> str:
        return f"{values[0]} in {self._names[0]} and {values[1]} in {self._names[1]}"

    def _extra_weights(self, parting: Parting) -> Iterator[str]:
        for name, weights in zip(self._names, parting.only_in, strict=True):
            yield from [f"only {name} has {abridged(weights)}"] * bool(weights)


class PairWords(PairPhrases):
    def headline(self) -> str:
        parting = self._result.parting
        if parting is None:
            return self._agreement()
        if parting.is_of_curves:
            return f"They part at {self._unit} {parting.step}, in {self._curve(parting)}."
        start = (
            f"They part at {self._unit} {parting.step}, in {_PLACES[parting.what]}: {self._detail(parting)}."
        )
        if parting.what is What.UPDATE:
            return f"{start} The gradients before it agree."
        agreeing = " and ".join(one.value for one in parting.agreeing if parting.what is not What.BATCH)
        verb = "agree" if parting.agreeing[:1] == (What.WEIGHTS,) else "agrees"
        return joined([start, agreeing and f"{agreeing.capitalize()} {verb}."])

    def _agreement(self) -> str:
        result = self._result
        kept = "recorded" if result.precision else "logged"
        extent = f"over the {counted(result.steps, self._unit)} that both have {kept}"
        if result.precision is None:
            return f"Their curves agree to within noise, {extent}."
        if not result.noise:
            return f"They agree exactly, {extent}."
        return f"They differ only by {result.precision} rounding, {extent}."

    def _times(self, factor: float) -> str:
        if 0 < factor < 1:
            return f"{_factor(1 / factor)} times as large in {self._names[0]}"
        return f"{_factor(factor)} times as large in {self._names[1]}"

    def _curve(self, parting: Parting) -> str:
        name = _SIGNALS.get(str(parting.name), parting.name)
        if parting.rates:
            return f"the {name}: it is {self._in_each(figures_apart(parting.rates))}"
        if parting.factor:
            return f"the {name}: from there it is {self._times(parting.factor)}"
        values = self._in_each(figures_apart(parting.values or ()))
        return f"the {name}: at {self._unit} {parting.values_step} it is {values}"

    def _detail(self, parting: Parting) -> str:
        sizes = self._in_each(figures_apart(parting.values)) if parting.values else ""
        match parting.what:
            case What.WEIGHTS if any(parting.only_in):
                return " and ".join(self._extra_weights(parting))
            case What.WEIGHTS if parting.shapes:
                return f"{parting.name} has the shape {self._in_each(list(map(shape_text, parting.shapes)))}"
            case What.WEIGHTS if not math.isfinite(sum(parting.values or ())):
                return f"{parting.name} has a norm of {sizes}"
            case What.WEIGHTS:
                others = f", the first of {parting.count:,} among {parting.total:,} tensors" * (
                    parting.count > 1
                )
                return f"{parting.name} differs{others}, by about {number(parting.distance, 2)} of its norm"
            case What.BATCH if parting.values and parting.values[0] != parting.values[1]:
                return f"the number of samples is {self._in_each(parting.values)}"
            case What.BATCH:
                return f"{parting.name} has other values"
            case What.FORWARD:
                module = f"{parting.name or 'the model'} ({parting.module_type})"
                return f"the output of {module} has a root mean square of {sizes}"
            case What.LOSS:
                return f"it is {self._times(parting.factor) if parting.factor else sizes}"
            case What.UPDATE if not parting.total:
                return f"the learning rate is {self._in_each(figures_apart(parting.rates or ()))}"
            case What.UPDATE if parting.is_of_weight_norms:
                return f"it is as large in both, but leaves {parting.name} with a norm of {sizes}"
        if parting.name is None:
            return f"every tensor's is {self._times(parting.factor or 1)}"
        among = f"{parting.count:,} of {parting.total:,} tensors"
        if parting.factor and parting.count > 1:
            return f"that of {among}, such as {parting.name}, is {self._times(parting.factor)}"
        return f"that of {parting.name} has a norm of {sizes}" + f"; {among} differ" * (parting.count > 1)

    def notes(self) -> Iterator[str]:
        """On the curves and the layers, which can be compared whatever made the runs part."""
        result = self._result
        if result.shift:
            own = max(self._runs[0].axis[0], self._runs[1].axis[0] + result.shift)
            steps = self._in_each([f"step {own}", f"step {own - result.shift}"])
            yield f"They count differently: {steps} are the same. Steps here are those of {self._names[0]}."
        if result.drifted_at is not None and not result.parting:
            yield f"From step {result.drifted_at} on, rounding has grown enough to hide all but a gross difference."
        if (curves := result.curves) and not result.parting:
            yield f"Rounding alone has moved their curves apart from step {curves.step} on, in {self._curve(curves)}."
        elif curves and result.parting and (result.parting.rates or not result.parting.is_of_curves):
            yield f"Their curves part at {self._unit} {curves.step}, in {self._curve(curves)}."
        elif result.parting and not curves:
            yield "Their curves agree to within noise."
        known = [layer for layer in result.layers if None not in layer.gradient]
        if result.parting and (unlike := sum(layer.spread > DIFFERENT for layer in known)):
            layers = f"{unlike:,} of {counted(len(known), 'layer')}"
            yield f"In {layers}, the typical gradient or update differs by over a factor of {DIFFERENT}."
        elif result.parting and known:
            yield f"Each layer's typical gradient and update agree to within a factor of {DIFFERENT}."
