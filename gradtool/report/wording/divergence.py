"""The message for a divergence."""

from __future__ import annotations

from gradtool.diagnosis import events
from gradtool.names import some_of
from gradtool.report.origin import may_be_caused_by_growth
from gradtool.report.wording.blame import blame_words
from gradtool.report.wording.phrases import Phrases, Words, joined, times

_LONG_STABLE = 50  # rows before the onset that make a run count as long stable


def diverged(phrases: Phrases, event: events.Diverged) -> Words:

    sentences = [_loss_sentence(phrases, event), _policy_sentence(event), _norm_sentence(phrases, event)]
    sentences += [_lr_sentence(phrases, event), _layers_sentence(event)]
    if event.final_zeros is not None:
        sentences.append(
            f"The share of zero gradients rose from {event.zeros_before:.0%} to {event.final_zeros:.0%}, "
            "which suggests dead units."
        )
    if event.nonfinite_step is not None:
        origin = event.incident and event.incident.origin
        role = (
            "may be a separate bug"
            if origin and not may_be_caused_by_growth(origin)
            else "is a symptom of this"
        )
        sentences.append(f"The NaN or Inf from {phrases.unit} {event.nonfinite_step} on {role}.")
    if (resumed := phrases.after_resume(event.step)) is not None:
        sentences.append(f"The divergence began just after the resume at {phrases.unit} {resumed}.")
    advice = _advice(phrases, event, resumed)
    is_blame_stated = event.jump_step is not None and event.lr_course == "jumped"
    if event.blame and not is_blame_stated:
        blame = blame_words(phrases, event)
        sentences.append(blame.evidence)
        if event.blame == "data":
            advice = f"Go back to before {phrases.step(event.step)}."
        advice = joined([advice, blame.advice])
    return Words(joined([*sentences, phrases.gap(event)]), advice)


def _loss_sentence(phrases: Phrases, event: events.Diverged) -> str:
    at = phrases.step(event.step)
    if event.witness == "reward":
        fall = f"from {event.reward_before:.3g} to {event.final_reward:.3g}"
        return f"From {at} on, the median reward fell {fall}, and never recovered."
    if event.witness != "loss" or event.final_loss is None:
        return f"The run diverged at {at}, and never recovered."

    rise = f"The loss rose from {event.loss_before:.3g} before {at} to a peak of {event.peak_loss:.3g}"
    end = "the model learned nothing afterwards" if event.never_learned else "never recovered"
    start = (
        "" if event.first_loss == event.loss_before else f" The first logged loss was {event.first_loss:.3g}."
    )
    return f"{rise}, and {end}: its final median is {event.final_loss:.3g}.{start}"


def _policy_sentence(event: events.Diverged) -> str:
    courses = {
        "KL": (event.kl_before, event.final_kl),
        "entropy": (event.entropy_before, event.final_entropy),
    }
    return joined(
        f"The median {name} went from {before:.3g} to {final:.3g}."
        for name, (before, final) in courses.items()
        if before is not None
    )


def _layers_sentence(event: events.Diverged) -> str:
    layers = f"layer{'s' * (len(event.layers) > 1)} {some_of(event.layers)}"
    if event.layers_interval is None:
        return f"The gradients rose first in {layers}." if event.layers else ""
    between = "Between the checkpoints of steps {} and {}".format(*event.layers_interval)
    if event.layers_witness == "weights":
        return f"{between}, the weights changed most in {layers}."
    return f"{between}, the mean gradient after clipping rose most in {layers}."


def _norm_sentence(phrases: Phrases, event: events.Diverged) -> str:
    if not (event.norm_before and event.peak_norm and event.final_norm):
        return ""
    factor, at = event.peak_norm / event.norm_before, f"at {phrases.unit} {event.peak_step}"
    if factor < 2:
        change = f"from {event.norm_before:.3g} to {event.final_norm:.3g}"
        return f"The gradient norm did not spike: its median went {change}."
    if phrases.run.precision.inferred:
        return (
            f"The gradient norm reached {times(factor)} its earlier median {at}. This corrects for "
            "inferred changes of the loss scale; `gradtool timeline` shows the uncorrected norms."
        )
    back = (
        f", and then fell to a median of {event.final_norm:.3g}"
        if event.final_norm < 2 * event.norm_before
        else ""
    )
    return (
        f"The gradient norm peaked at {event.peak_norm:.3g} {at}, {times(factor)} its earlier median of "
        f"{event.norm_before:.3g}{back}."
    )


def _lr_sentence(phrases: Phrases, event: events.Diverged) -> str:
    if event.lr is None:
        return ""
    if event.lr_course == "jumped":
        jump = f"from {event.lr_before:.3g} to {event.lr:.3g}"
        return f"The learning rate jumped {jump} at {phrases.unit} {event.lr_jump_step}."
    trend = " and still rising" if event.lr_course == "warming" else ""
    return f"At {phrases.step(event.step)} the learning rate was {event.lr:.3g}{trend}."


def _safer_lr(event: events.Diverged) -> str:
    if event.lr is None:
        return "a lower learning rate"
    if event.lr_course == "jumped":
        return f"the learning rate held near {event.lr_before:.3g}, not {event.lr:.3g}"
    if event.lr_course == "warming":
        return f"a peak learning rate well below {event.lr:.3g}"
    warm_up = ", and a warm-up" if event.lr_course == "cold" else ""
    return f"a learning rate well below {event.lr:.3g}{warm_up}"


def _advice(phrases: Phrases, event: events.Diverged, resumed: int | None) -> str:
    change = _safer_lr(event) + (", or a stronger KL penalty" if event.witness == "reward" else "")
    if resumed is not None and event.lr_course != "jumped":
        return f"Check that the resume restored the weights and the optimizer's state. If so, continue with {change}."
    first = event.first_loss
    had_learned = first is None or (event.loss_before or 0) < first - 0.1 * abs(first)
    rows_before = int((phrases.run.axis < event.step).sum())
    is_early = event.step <= 1 or rows_before < (5 if had_learned else _LONG_STABLE)
    if is_early and phrases.begins_at_the_start and not phrases.can_resume:
        sentences = [f"Start again with {change}."]
    else:
        sentences = [f"Go back to before {phrases.step(event.step)}, and continue with {change}."]
    if phrases.can_resume:
        sentences.append("Loading a checkpoint restores its learning rate, so set the new one after loading.")
    if rows_before >= _LONG_STABLE and event.lr_course in (None, "steady") and not event.blame:
        sentences.append("The run had long been stable, so check the data at that point too.")
    return joined(sentences)
