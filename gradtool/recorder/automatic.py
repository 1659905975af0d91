"""Finds what is being trained, and records each model. `gradtool run` and the callbacks use it."""

from __future__ import annotations

import gc
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtool.recorder.backup import copies_of_buffers
from gradtool.recorder.hooks import events
from gradtool.recorder.hooks.in_backward import backward_optimizers
from gradtool.recorder.hooks.steps import inner_optimizer
from gradtool.recorder.models import FoundModel, find_models, known_modules, wrapper_of
from gradtool.recorder.process import process_hooks
from gradtool.recorder.recording import Recording
from gradtool.recorder.settings import Settings
from gradtool.recorder.stacks import ready_among
from gradtool.recorder.stacks.unknown import GradientWatch
from gradtool.recorder.step_count import StepCount
from gradtool.recorder.warn_once import WarnOnce
from gradtool.training.modules import weights_of

_MOST_MODELS = 32  # one after another; a loop that makes more is an inner one


class Fit(NamedTuple):
    """What a framework says that it trains."""

    model: nn.Module
    optimizers: Iterable[Optimizer]
    step: Callable[[], int]
    arguments: Callable[[], Mapping[str, Any]]  # that it was given
    measures_unscaled: bool = False  # after a scaler's `unscale_`


@dataclass(eq=False)
class _Training:
    """It outlives its recording, so that a new optimizer for the same weights goes on counting."""

    place: int  # 0 is the folder itself; models that are trained beside that one get folders in it
    # torch refuses to convert a module whose weights have weak references, so only those of no module get one.
    models: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    loose: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)
    recording: Recording | None = None
    next_step: int = 0
    earlier_steps: int = 0  # of its earlier recordings

    @property
    def steps(self) -> int:
        return self.earlier_steps + (self.recording.steps if self.recording else 0)

    @property
    def weights(self) -> set[int]:
        """Their ids."""
        return {
            *self.loose,
            *(id(weight) for model in self.models for weight in model.parameters(recurse=False)),
        }

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self.recording.machine.optimizers) if self.recording else []

    def include(self, found: FoundModel) -> None:
        self.models.update(part for model in found.models for part in model.modules())
        known = self.weights
        self.loose.update((id(one), one) for one in found.whole.parameters() if id(one) not in known)

    def end(self, ending: events.TrainingEnded) -> None:
        recording, self.recording = self.recording, None
        if recording:
            self.next_step = recording.machine.next_step
            self.earlier_steps += recording.steps
            recording.close(ending)


class AutomaticRecorder:
    def __init__(
        self,
        settings: Settings,
        warn: WarnOnce | None = None,
        on_write: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`on_write` is given the folder of each journal that is written to."""
        self._settings, self._warn, self._on_write = settings, warn or WarnOnce(), on_write
        self._trainings: list[_Training] = []
        self._unplaced: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self._seen: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # with its number of groups
        self._early_buffers: dict[int, Tensor] = {}
        self._early_weights: dict[int, set[int]] = {}
        self._fit: Fit | None = None
        self._watch: GradientWatch | None = None  # of a backward pass after which a recording may begin
        backward_optimizers().skips_nonfinite = settings.intervenes
        self._models = self._missed = self._earlier_steps = 0
        process_hooks().subscribe(self, self._warn)

    @property
    def steps(self) -> int:
        """How many this process has made. Of models that are trained side by side, the one with most counts."""
        return self._earlier_steps + max((training.steps for training in self._trainings), default=0)

    def close(self, error: BaseException | None = None) -> None:
        self.end_fit(error)
        process_hooks().unsubscribe(self)

    def note_optimizer(self, optimizer: Any) -> None:
        if (inner := inner_optimizer(optimizer)) not in self._seen:
            self._seen[inner] = len(getattr(inner, "param_groups", ()))
            self._unplaced[id(inner)] = inner
            if not any(training.recording for training in self._trainings):
                process_hooks().expect_first_step()

    def begin_fit(self, fit: Fit) -> None:
        self.end_fit(None)
        self._fit = fit._replace(optimizers=())
        for optimizer in fit.optimizers:
            self.note_optimizer(optimizer)

    def end_fit(self, error: BaseException | None) -> None:
        with process_hooks().muted():
            self.handle(events.TrainingEnded(error))

    def handle(self, event: events.Event) -> None:
        with self._warn.on_errors():
            self._prepare_for(event)
        if not isinstance(event, events.BackwardStarted):
            self._watch = None
        if isinstance(event, events.TrainingEnded):
            for training in self._trainings:
                self._end(training, event)
            self._earlier_steps, self._trainings, self._fit = self.steps, [], None
            self._seen.clear()
            self._unplaced.clear()
        elif not (self._fit and self._fit.measures_unscaled and event == events.GradientsRead("unscale")):
            recordings = [training.recording for training in self._trainings if training.recording]
            for recording in recordings:
                recording.machine.has_rivals = len(recordings) > 1
                recording.handle(event)

    def _prepare_for(self, event: events.Event) -> None:
        if self._watch:  # no event comes within its backward pass, which may have raised
            self._watch.close()
        match event:
            case events.ForwardStarted(module) if self._unplaced:
                self._early_weights = {id(module): set(map(id, module.parameters()))}
                if self._settings.intervenes:
                    modules = known_modules(module.modules())
                    self._early_buffers = copies_of_buffers(
                        one for part in modules for one in part.buffers(False)
                    )
            case events.BackwardStarted(roots) if self._unplaced:
                self._watch = GradientWatch(roots)
            case events.BackwardFinished():
                self._note_backward_optimizers()
                if self._trainings or self._seen:
                    self._note_changes()
                    self._arrange()
                else:
                    self._begin_without_optimizer()
            case events.OptimizerDestroyed(optimizer):
                for training in self._trainings:
                    if optimizer in training.optimizers:
                        self._end(training, events.TrainingEnded())
            case events.NonfiniteLossRead():
                self._arrange()
            case events.Clipping(weights) if self._unplaced and any(
                weight.grad is not None for weight in weights
            ):
                self._arrange()  # the loop assigns its gradients, so there was no backward pass
            case events.TrainingEnded(error) if error and not self._trainings:  # it died in its first step
                self._arrange()
            case events.UpdateStarted(optimizer):
                self.note_optimizer(optimizer)  # it may be a copy, or from before recording began
                self._arrange()
            case events.SecondThreadTrains():
                self._warn("several threads are training, so nothing more is recorded")
                self._trainings = []

    def _note_backward_optimizers(self) -> None:
        """Optimizers that have stepped within backward are recorded as one."""
        if (stepped := backward_optimizers()).gradients:
            for key in [key for key in self._unplaced if key in stepped.members]:
                del self._unplaced[key]
            self.note_optimizer(stepped)

    def _end(self, training: _Training, ending: events.TrainingEnded) -> None:
        with self._warn.on_errors():
            training.end(ending)
            if not ending.is_exiting:
                process_hooks().tape.forget_model(training.weights)

    def _arrange(self) -> None:
        """Optimizers that were made at one time train one model, or an ensemble such as a GAN."""
        optimizers = ready_among(self._unplaced.values()) if self._unplaced else []
        for optimizer in optimizers:
            del self._unplaced[id(optimizer)]
        optimizers = [one for one in optimizers if hasattr(one, "param_groups") and weights_of([one])]
        if not optimizers:
            return
        weights = weights_of(optimizers)
        training = next(
            (one for one in self._trainings if self._fit or not one.weights.isdisjoint(weights)), None
        )
        recording = training and training.recording
        if (
            training
            and recording
            and training.weights.issuperset(weights)
            and recording.machine.stack.refresh()
        ):
            recording.machine.optimizers.update(optimizers)
        else:
            if training:
                optimizers = [*training.optimizers, *optimizers]
                training.end(events.TrainingEnded())
            found = self._found(weights_of(optimizers))
            # An optimizer of no model's weights, beside a model's, tunes an input or the like.
            is_wanted = found.models or not any(one.recording for one in self._trainings)
            if not (training or (is_wanted and (training := self._new_training()))):
                return
            self._begin(training, found, optimizers)
        for optimizer in () if self._fit else optimizers:
            weakref.finalize(optimizer, self._on_collected, training, os.getpid()).atexit = False

    def _note_changes(self) -> None:
        """`add_param_group` may bring a module that is not recorded yet, and a model may be sharded late."""
        for training in self._trainings:
            is_outdated = training.recording and not training.recording.machine.stack.refresh()
            for optimizer in training.optimizers:
                has_grown = not self._fit and self._seen.get(optimizer) != len(optimizer.param_groups)
                self._seen[optimizer] = len(optimizer.param_groups)
                if is_outdated or (has_grown and not training.weights.issuperset(weights_of([optimizer]))):
                    self._unplaced[id(optimizer)] = optimizer

    def _found(self, weights: dict[int, Tensor]) -> FoundModel:
        called = dict(process_hooks().tape.called)
        if self._fit is None:
            return find_models(weights, called, self._early_weights)
        return FoundModel(wrapper_of(self._fit.model, called.values()), [self._fit.model])

    def _new_training(self) -> _Training | None:
        self._models += 1
        if self._models > _MOST_MODELS and not self._fit:
            self._warn(f"only the first {_MOST_MODELS} models of a process are recorded")
            return None
        if any(training.recording for training in self._trainings):
            gc.collect()  # an optimizer and its scheduler are a cycle
        taken = {training.place for training in self._trainings if training.recording}
        training = _Training(next(place for place in count() if place not in taken))
        steps = self.steps
        self._trainings = [*(one for one in self._trainings if one.place != training.place), training]
        self._earlier_steps += steps - self.steps
        return training

    def _begin(self, training: _Training, found: FoundModel, optimizers: list[Optimizer]) -> None:
        settings = self._settings
        if training.place:
            settings = replace(settings, folder=os.path.join(settings.folder, f"model_{training.place + 1}"))
        training.include(found)
        steps = StepCount(training.next_step, self._fit.step if self._fit else None)
        buffers, self._early_buffers = self._early_buffers, {}
        training.recording = Recording(
            found,
            settings,
            self._warn,
            steps,
            optimizers,
            buffers,
            self._on_write,
            self._watch,
            self._fit.arguments if self._fit else dict,
        )

    def _on_collected(self, training: _Training, process: int) -> None:
        """The script is done with the model, and wants its memory back."""
        if process == os.getpid() and training.recording and not training.optimizers:
            with process_hooks().steps.calls.paused():
                self._end(training, events.TrainingEnded())

    def _begin_without_optimizer(self) -> None:
        tape = process_hooks().tape
        weights: list[Tensor] = [
            weight for module in known_modules(tape.called.values()) for weight in module.parameters()
        ]
        weights = weights or [leaf.tensor for call in tape.segment.calls for leaf in call.externals()]
        trained = {id(weight): weight for weight in weights if weight.grad is not None}
        if trained and (training := self._new_training()):
            training.next_step = self._missed
            self._begin(training, self._found(trained), [])
        self._missed += 1
