"""Finds the models that a script trains, and records each. `gradtool run` and the callbacks use it."""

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
from gradtool.recorder.stacks import ready_optimizers
from gradtool.recorder.stacks.unknown import UnknownStackDetector
from gradtool.recorder.step_count import StepCount
from gradtool.recorder.warn_once import WarnOnce
from gradtool.training.modules import weights_of

_MOST_MODELS = 32  # per process; a script that makes more is training in an inner loop


class Fit(NamedTuple):
    """One training run of the Hugging Face Trainer or of Lightning."""

    model: nn.Module
    optimizers: Iterable[Optimizer]
    step: Callable[[], int]
    arguments: Callable[[], Mapping[str, Any]]  # the framework's arguments or hyperparameters
    measures_unscaled: bool = False  # measure the gradients after a scaler's `unscale_`


@dataclass(eq=False)
class _Training:
    """A model that is being trained. It outlives its Recording, so a new optimizer continues the step count."""

    slot: int  # 0 records to the output folder, and n to its subfolder `model_{n + 1}`
    # torch cannot convert a module whose weights have weak references, so refer to the modules where possible.
    models: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    bare_weights: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)
    recording: Recording | None = None
    next_step: int = 0
    earlier_steps: int = 0  # steps of earlier recordings

    @property
    def steps(self) -> int:
        return self.earlier_steps + (self.recording.steps if self.recording else 0)

    @property
    def weight_ids(self) -> set[int]:
        return {
            *self.bare_weights,
            *(id(weight) for model in self.models for weight in model.parameters(recurse=False)),
        }

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self.recording.machine.optimizers) if self.recording else []

    def include(self, found: FoundModel) -> None:
        self.models.update(part for model in found.models for part in model.modules())
        known = self.weight_ids
        self.bare_weights.update(
            (id(weight), weight) for weight in found.whole.parameters() if id(weight) not in known
        )

    def end(self, ending: events.TrainingEnded) -> None:
        recording, self.recording = self.recording, None
        if recording:
            self.next_step = recording.machine.next_step
            self.earlier_steps += recording.steps
            recording.close(ending)


class AutomaticRecorder:
    """Groups optimizers by the model that they train, and passes the hooks' events to a Recording of each."""

    def __init__(
        self,
        settings: Settings,
        warn: WarnOnce | None = None,
        on_write: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`on_write` is called with the journal's folder after each write."""
        self._settings, self._warn, self._on_write = settings, warn or WarnOnce(), on_write
        self._trainings: list[_Training] = []
        self._unassigned: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self._group_counts: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._early_buffers: dict[int, Tensor] = {}
        self._early_weights: dict[int, set[int]] = {}
        self._fit: Fit | None = None
        self._watch: UnknownStackDetector | None = None  # watches the backward pass before a recording begins
        backward_optimizers().skips_nonfinite = settings.intervenes
        self._model_count = self._passes_before_recording = self._earlier_steps = 0
        process_hooks().subscribe(self, self._warn)

    @property
    def steps(self) -> int:
        """The number of steps that this process has made. Of models trained side by side, the highest count is used."""
        return self._earlier_steps + max((training.steps for training in self._trainings), default=0)

    def close(self, error: BaseException | None = None) -> None:
        self.end_fit(error)
        process_hooks().unsubscribe(self)

    def note_optimizer(self, optimizer: Any) -> None:
        """Registers an optimizer. Its model is looked for after the next backward pass."""
        if (inner := inner_optimizer(optimizer)) not in self._group_counts:
            self._group_counts[inner] = len(getattr(inner, "param_groups", ()))
            self._unassigned[id(inner)] = inner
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
            self._group_counts.clear()
            self._unassigned.clear()
        elif not (self._fit and self._fit.measures_unscaled and event == events.GradientsRead("unscale")):
            recordings = [training.recording for training in self._trainings if training.recording]
            for recording in recordings:
                recording.machine.has_other_models = len(recordings) > 1
                recording.handle(event)

    def _prepare_for(self, event: events.Event) -> None:
        """Starts or ends recordings as the event requires, before they receive it."""
        if self._watch:  # its backward pass has ended, or has raised
            self._watch.close()
        match event:
            case events.ForwardStarted(module) if self._unassigned:
                self._early_weights = {id(module): set(map(id, module.parameters()))}
                if self._settings.intervenes:
                    modules = known_modules(module.modules())
                    self._early_buffers = copies_of_buffers(
                        buffer for part in modules for buffer in part.buffers(False)
                    )
            case events.BackwardStarted(roots) if self._unassigned:
                self._watch = UnknownStackDetector(roots)
            case events.BackwardFinished():
                self._note_backward_optimizers()
                if self._trainings or self._group_counts:
                    self._reassign_changed_optimizers()
                    self._assign_optimizers()
                else:
                    self._begin_without_optimizer()
            case events.OptimizerDestroyed(optimizer):
                for training in self._trainings:
                    if optimizer in training.optimizers:
                        self._end(training, events.TrainingEnded())
            case events.NonfiniteLossRead():
                self._assign_optimizers()
            case events.Clipping(weights) if self._unassigned and any(
                weight.grad is not None for weight in weights
            ):
                self._assign_optimizers()  # the loop assigns its gradients, so there was no backward pass
            case events.TrainingEnded(error) if error and not self._trainings:  # it failed in its first step
                self._assign_optimizers()
            case events.UpdateStarted(optimizer):
                self.note_optimizer(optimizer)  # it may be a copy, or older than the recorder
                self._assign_optimizers()
            case events.SecondThreadTrains():
                self._warn(
                    "several threads are training at once, which gradtool cannot follow, so recording has stopped"
                )
                self._trainings = []

    def _note_backward_optimizers(self) -> None:
        """Replaces the optimizers that step within backward by one BackwardOptimizers, which stands for them all."""
        if (stepped := backward_optimizers()).gradients:
            for key in [key for key in self._unassigned if key in stepped.members]:
                del self._unassigned[key]
            self.note_optimizer(stepped)

    def _end(self, training: _Training, ending: events.TrainingEnded) -> None:
        with self._warn.on_errors():
            training.end(ending)
            if not ending.is_exiting:
                process_hooks().tape.forget_model(training.weight_ids)

    def _assign_optimizers(self) -> None:
        """Gives the new optimizers a recording. Those made together train one model, or an ensemble such as a GAN."""
        optimizers = ready_optimizers(self._unassigned.values()) if self._unassigned else []
        for optimizer in optimizers:
            del self._unassigned[id(optimizer)]
        optimizers = [
            optimizer
            for optimizer in optimizers
            if hasattr(optimizer, "param_groups") and weights_of([optimizer])
        ]
        if not optimizers:
            return
        weights = weights_of(optimizers)
        training = next(
            (other for other in self._trainings if self._fit or not other.weight_ids.isdisjoint(weights)),
            None,
        )
        recording = training and training.recording
        if (
            training
            and recording
            and training.weight_ids.issuperset(weights)
            and recording.machine.stack.refresh()
        ):
            recording.machine.optimizers.update(optimizers)
        else:
            if training:
                optimizers = [*training.optimizers, *optimizers]
                training.end(events.TrainingEnded())
            found = self._find_model(weights_of(optimizers))
            # While a model is recorded, ignore an optimizer of bare tensors, such as an adversarial input's.
            is_wanted = found.models or not any(other.recording for other in self._trainings)
            if not (training or (is_wanted and (training := self._new_training()))):
                return
            self._begin(training, found, optimizers)
        for optimizer in () if self._fit else optimizers:
            weakref.finalize(optimizer, self._on_collected, training, os.getpid()).atexit = False

    def _reassign_changed_optimizers(self) -> None:
        """Restarts a recording if `add_param_group` has brought new modules, or the model has been sharded."""
        for training in self._trainings:
            is_outdated = training.recording and not training.recording.machine.stack.refresh()
            for optimizer in training.optimizers:
                has_grown = not self._fit and self._group_counts.get(optimizer) != len(optimizer.param_groups)
                self._group_counts[optimizer] = len(optimizer.param_groups)
                if is_outdated or (has_grown and not training.weight_ids.issuperset(weights_of([optimizer]))):
                    self._unassigned[id(optimizer)] = optimizer

    def _find_model(self, weights: dict[int, Tensor]) -> FoundModel:
        called = dict(process_hooks().tape.called)
        if self._fit is None:
            return find_models(weights, called, self._early_weights)
        return FoundModel(wrapper_of(self._fit.model, called.values()), [self._fit.model])

    def _new_training(self) -> _Training | None:
        self._model_count += 1
        if self._model_count > _MOST_MODELS and not self._fit:
            self._warn(f"only the first {_MOST_MODELS} models of a process are recorded")
            return None
        if any(training.recording for training in self._trainings):
            gc.collect()  # an unused optimizer may live on in a reference cycle with its scheduler
        taken = {training.slot for training in self._trainings if training.recording}
        training = _Training(next(slot for slot in count() if slot not in taken))
        steps = self.steps
        self._trainings = [*(other for other in self._trainings if other.slot != training.slot), training]
        self._earlier_steps += steps - self.steps
        return training

    def _begin(self, training: _Training, found: FoundModel, optimizers: list[Optimizer]) -> None:
        settings = self._settings
        if training.slot:
            settings = replace(settings, folder=os.path.join(settings.folder, f"model_{training.slot + 1}"))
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
        """Ends a recording whose optimizers have been garbage collected, so that the model can be freed."""
        if process == os.getpid() and training.recording and not training.optimizers:
            with process_hooks().steps.calls.paused():
                self._end(training, events.TrainingEnded())

    def _begin_without_optimizer(self) -> None:
        """Starts to record a loop that updates its weights by hand."""
        tape = process_hooks().tape
        weights: list[Tensor] = [
            weight for module in known_modules(tape.called.values()) for weight in module.parameters()
        ]
        weights = weights or [leaf.tensor for call in tape.segment.calls for leaf in call.externals()]
        trained = {id(weight): weight for weight in weights if weight.grad is not None}
        if trained and (training := self._new_training()):
            training.next_step = self._passes_before_recording
            self._begin(training, self._find_model(trained), [])
        self._passes_before_recording += 1
