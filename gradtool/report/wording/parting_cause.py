"""What two runs' settings show of why they part, and what to try."""

from __future__ import annotations

import math

from gradtool.comparison.parting import Parting, What, cause_of_factor, is_same_factor
from gradtool.report.wording.parting import PairPhrases, figures_apart
from gradtool.report.wording.phrases import Words, joined
from gradtool.runs.settings import Setting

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


class PartingCause(PairPhrases):
    def words(self) -> Words:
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
        is_too_small = cause == "ranks" and self._has_divided_twice(parting)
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
        split, versions = self._differing("accumulation", "ranks"), self._differing("version.torch")
        is_dropout = "Dropout" in str(parting.module_type)
        has_same_size = parting.what is What.BATCH and len(set(parting.values or ())) == 1
        is_drawn = is_dropout or has_same_size or parting.what is What.WEIGHTS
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
            case What.WEIGHTS if parting.shapes:
                return Words("", "Check that both build the same model.")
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
            case What.WEIGHTS | What.BATCH | What.FORWARD if is_drawn and versions:
                return Words(
                    f"{versions} Two versions can draw other random numbers from one seed.",
                    "Load the same saved weights and batches in both, and turn dropout off.",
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
            case What.FORWARD if is_dropout:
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
            case What.GRADIENT if skipping := self._overflowing_under_a_scaler(parting):
                return Words(
                    f"{skipping} has a loss scaler, which skips such a step, so it is then an update behind.",
                    "Give its GradScaler a lower init_scale, so that it skips none of the steps that are compared.",
                )
            case What.GRADIENT if parting.values and not math.isfinite(sum(parting.values)):
                return Words(
                    self._differing("compute_dtype", "loss_scale"), "Run `gradtool diagnose` on that run."
                )
            case What.GRADIENT if parting.name is None:
                return Words(split, "Look for a factor on the loss or on the gradients.")
            case What.GRADIENT:
                return Words(
                    split,
                    "Look for a detach, a frozen weight, or gradients that are not cleared or not reduced.",
                )
        return self._of_update(parting, is_resumed=is_resumed)

    def _overflowing_under_a_scaler(self, parting: Parting) -> str | None:
        sides = zip(self._names, self._settings, parting.values or (), strict=False)
        return next((name for name, one, norm in sides if math.isinf(norm) and one.get("loss_scale")), None)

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
            facts = joined([f"{ratio} is {self._in_each(figures_apart(parting.rates))}.", facts])
        if is_resumed:
            return Words(facts, "Save and load the state of the optimizer and of the scheduler.")
        if parting.rates:
            return Words(
                facts, "Compare the learning rates, the schedules, and where the scheduler is stepped."
            )
        return Words(facts, "Compare the optimizers, the clipping, and any code that changes the weights.")


def _shown(value: Setting) -> str:
    return "not set" if value is None else str(value)
