"""The likely cause of two runs' first difference, from their settings, and what to try."""

from __future__ import annotations

import math

from gradtool.comparison.parting import Parting, What, cause_of_factor, is_same_factor
from gradtool.report.wording.parting import PairPhrases, distinct_numbers
from gradtool.report.wording.phrases import Words, joined
from gradtool.runs.settings import Setting

# For each name that `cause_of_factor` returns: phrases for the settings involved, and the advice.
_FACTORS = {
    "ranks": ({"ranks": "{} ranks"}, "Average the gradients over the ranks instead of summing them."),
    "accumulation": (
        {"accumulation": "{} micro-batches in a step"},
        "Divide each micro-batch's loss by the number of micro-batches, exactly once.",
    ),
    "ranks and accumulation": (
        {"ranks": "{} ranks", "accumulation": "{} micro-batches in a step"},
        "Average over the ranks and over the micro-batches, once each.",
    ),
    "loss_scale": (
        {"loss_scale": "a loss scale of {:g}"},
        "Unscale the gradients exactly once per step, with scaler.unscale_ or scaler.step.",
    ),
    "batch_size": ({"batch_size": "{} samples in a step"}, "Check whether the loss is a mean or a sum."),
}
_IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")  # these change only the rounding


class PartingCause(PairPhrases):
    """Explains two runs' first difference by the settings that differ between them."""

    def words(self) -> Words:
        parting = self._result.parting
        if parting is None:
            return Words("")
        resumed = self._resumed(parting.step)
        words = self._explain_factor(parting) or self._explain_quantity(parting, is_resumed=bool(resumed))
        return Words(joined([resumed, words.evidence]), words.advice)

    def _resumed(self, step: int) -> str | None:
        steps = step, step - self._result.shift
        starts = [int(run.axis[0]) + self._result.shift * at for at, run in enumerate(self._runs)]
        for name, run, run_step, start in zip(self._names, self._runs, steps, starts, strict=True):
            if run_step in run.resumed_at or (step == start > min(starts) + 1 and self._result.precision):
                return f"{_capitalized(name)} was resumed at that {self._unit}."
        return None

    def _explain_factor(self, parting: Parting) -> Words | None:
        """Explains a factor that equals the number of ranks, the accumulation, the loss scale or the batch size."""
        if parting.rates or not (cause := cause_of_factor(parting.factor, *self._settings)):
            return None
        phrases, advice = _FACTORS[cause]
        facts = []
        for name, settings in zip(self._names, self._settings, strict=True):
            if held := [
                text.format(settings[key]) for key, text in phrases.items() if settings.get(key, 1) != 1
            ]:
                facts.append(f"{_capitalized(name)} has {' and '.join(held)}.")
        is_too_small = cause == "ranks" and self._has_divided_twice(parting)
        return Words(
            joined(facts),
            "DDP and FSDP average over the ranks already; do not divide again." if is_too_small else advice,
        )

    def _has_divided_twice(self, parting: Parting) -> bool:
        """Whether the run with more ranks has the smaller values, as if it divided by the world size twice."""
        first, second = (float(settings.get("ranks") or 1) for settings in self._settings)
        return math.log(parting.factor or 1) * math.log(second / first) < 0

    def _differing_settings(self, *names: str) -> str:
        """Returns a sentence for each of these settings that differs between the runs."""
        first, second = self._settings
        pairs = ((name, first.get(name), second.get(name)) for name in names)
        return joined(
            f"The setting {name} is {self._in_each([_shown(a), _shown(b)])}."
            for name, a, b in pairs
            if a != b and first and second
        )

    def _explain_quantity(self, parting: Parting, *, is_resumed: bool) -> Words:
        split, versions = (
            self._differing_settings("accumulation", "ranks"),
            self._differing_settings("version.torch"),
        )
        is_dropout = "Dropout" in str(parting.module_type)
        has_same_size = parting.what is What.BATCH and len(set(parting.values or ())) == 1
        is_random = is_dropout or has_same_size or parting.what is What.WEIGHTS
        if any(parting.only_in):
            facts = "" if parting.what is What.WEIGHTS else f"{' and '.join(self._extra_weights(parting))}."
            return Words(
                _capitalized(facts), "Check that both runs build the same model, with the same weights tied."
            )
        match parting.what:
            case _ if parting.is_from_curves and not parting.rates:
                return Words(
                    "",
                    None
                    if self._result.precision
                    else "Record both runs with `gradtool run` to find the cause.",
                )
            case What.WEIGHTS if parting.shapes:
                return Words("", "Check that both runs build the same model.")
            case What.WEIGHTS if is_resumed:
                return Words("", "Load the checkpoint with strict=True, and save it in the training dtype.")
            case What.BATCH if is_resumed:
                return Words("", "Save and restore the data loader's position and the RNG states.")
            case What.WEIGHTS | What.BATCH if seeds := self._differing_settings("seed"):
                return Words(
                    f"The runs have different seeds. {seeds}",
                    "Use the same seed in both runs, to compare them step by step.",
                )
            case What.WEIGHTS | What.BATCH | What.FORWARD if is_random and versions:
                return Words(
                    f"{versions} Two versions can draw different random numbers from the same seed.",
                    "Load the same saved weights and batches in both runs, and turn dropout off.",
                )
            case What.WEIGHTS:
                return Words(
                    "The runs seem to start from different seeds or checkpoints.",
                    "Start both runs from the same weights.",
                )
            case What.BATCH:
                return Words(
                    self._differing_settings("batch_size") and split,
                    "Give both runs the same samples in each step, with the same preprocessing.",
                )
            case What.FORWARD if is_dropout:
                advice = (
                    "Check that both models are in training mode, and turn dropout off if its masks differ."
                )
                return Words(self._differing_settings("seed") or split, advice)
            case What.FORWARD:
                advice = (
                    "Compare the code, settings, mode and masks of that module and of those just before it."
                )
                return Words(
                    split, advice + " Batch norm's statistics change when a batch is split." * bool(split)
                )
            case What.LOSS if split:
                return Words(
                    split,
                    "Divide the loss by the whole step's number of tokens or samples, not by each part's.",
                )
            case What.LOSS:
                return Words("", "Compare the loss functions, their masks and their reductions.")
            case What.GRADIENT if skipping := self._run_with_scaler_overflow(parting):
                return Words(
                    f"{_capitalized(skipping)} has a loss scaler, which skips this step, so it falls an update behind.",
                    "Give its GradScaler a lower init_scale, so that it skips none of the steps that are compared.",
                )
            case What.GRADIENT if parting.values and not math.isfinite(sum(parting.values)):
                return Words(
                    self._differing_settings("compute_dtype", "loss_scale"),
                    "Run `gradtool diagnose` on the run with NaN or Inf.",
                )
            case What.GRADIENT if parting.name is None:
                return Words(split, "Look for code that scales the loss or the gradients.")
            case What.GRADIENT:
                return Words(
                    split,
                    "Look for a detach, a frozen weight, or gradients that are not cleared or not all-reduced.",
                )
        return self._explain_update(parting, is_resumed=is_resumed)

    def _run_with_scaler_overflow(self, parting: Parting) -> str | None:
        """Names the run whose gradient overflowed under a loss scaler, if there is one."""
        sides = zip(self._names, self._settings, parting.values or (), strict=False)
        return next(
            (name for name, settings, norm in sides if math.isinf(norm) and settings.get("loss_scale")), None
        )

    def _explain_update(self, parting: Parting, *, is_resumed: bool) -> Words:
        names = dict.fromkeys(
            name for settings in self._settings for name in settings if name.startswith("optimizer")
        )
        facts = self._differing_settings(
            *(name for name in names if not name.endswith(_IMPLEMENTATIONS)), "clip", "scheduler"
        )
        if parting.rates and parting.total:
            is_ratio = parting.rates[0] and is_same_factor(
                parting.factor, parting.rates[1] / parting.rates[0]
            )
            ratio = "That is the ratio of the learning rates:" if is_ratio else "The learning rate is"
            facts = joined([f"{ratio} {self._in_each(distinct_numbers(parting.rates))}.", facts])
        if is_resumed:
            return Words(facts, "Save and load the state of the optimizer and of the scheduler.")
        if parting.rates:
            return Words(
                facts, "Compare the learning rates, the schedules, and where the scheduler is stepped."
            )
        return Words(facts, "Compare the optimizers, the clipping, and any code that changes the weights.")


def _capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def _shown(value: Setting) -> str:
    return "not set" if value is None else str(value)
