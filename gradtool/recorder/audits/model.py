"""The model, its optimizers and the progress of the run, as shared by all audits."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from gradtool.recorder.audits.loaders import Loaders
from gradtool.recorder.audits.samples import Sample, has_nonzero, is_distinctive, samples_of
from gradtool.recorder.hooks import setup
from gradtool.recorder.hooks.calls import Kind
from gradtool.recorder.hooks.frames import Site
from gradtool.recorder.journal import Journal
from gradtool.recorder.models import find_models
from gradtool.recorder.process import process_hooks
from gradtool.recorder.ranks import RankSync
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.step_count import StepCount
from gradtool.recorder.trace.calls import Call, forward_inputs
from gradtool.training.gradients import named_parameters
from gradtool.training.modules import unwrapped, weights_of


class AuditedModel:
    """One recorded model as the audits see it. Weights are identified by `id`, here and in the audits."""

    def __init__(
        self,
        stack: PlainStack,
        models: Collection[nn.Module],
        ranks: RankSync,
        journal: Journal,
        count: StepCount,
        *,
        is_manual: bool,
    ) -> None:
        self.stack, self.models, self.ranks, self.journal, self.count = stack, models, ranks, journal, count
        self.optimizers: Collection[Optimizer] = ()  # those that train this model
        self.is_manual = is_manual  # the loop calls `record`
        self.loaders = Loaders()
        self.first_step = 0  # the step number of the first update
        self._initial_samples = self.samples_of({id(weight): weight for weight in stack.weights.values()})
        self.step = self.updates = 0  # `updates` counts from the start of this recording
        self.passes = 0  # backward passes, since the last update
        self.script_read_gradients = False  # since the last backward pass
        self.is_audited = True  # the step lies in an audit window

    @property
    def optimized_weights(self) -> dict[int, Tensor]:
        """The weights in this model's optimizers, by id."""
        return weights_of(self.optimizers)

    @staticmethod
    def ids_in_any_optimizer() -> set[int]:
        return set(
            weights_of(optimizer for optimizer in setup.optimizers if hasattr(optimizer, "param_groups"))
        )

    def samples_of(self, weights: Mapping[int, Tensor]) -> dict[int, Sample]:
        return samples_of({key: self.stack.values_of(weight) for key, weight in weights.items()})

    def with_gradient(self, weights: Iterable[Tensor]) -> list[Tensor]:
        return [weight for weight in weights if self.stack.gradient_of(weight) is not None]

    def has_gradient(self, weights: Iterable[Tensor]) -> bool:
        """Whether any of the weights has a nonzero gradient."""
        return has_nonzero(map(self.stack.gradient_of, weights))

    def weights_under(self, model: nn.Module) -> Iterator[Tensor]:
        return (weight for module in model.modules() for weight in self.stack.weights_in(module))

    def matrices(self) -> set[int]:
        """The ids of the weights with two or more dimensions in their full shape."""
        shapes = zip(self.stack.weights.values(), self.stack.whole_shapes().values(), strict=True)
        return {id(weight) for weight, shape in shapes if len(shape) > 1}

    def are_unchanged(self, weights: Mapping[int, Tensor]) -> bool:
        """Whether the weights still have the values that they had when recording began."""
        samples = self.samples_of(weights).items()
        return all(np.array_equal(sample, self._initial_samples.get(key, ())) for key, sample in samples)

    def copies_among(self, weights: Mapping[int, Tensor]) -> set[int]:
        """The ids of the weights that started equal to another weight of the model, as in a target network."""
        initial = self._initial_samples
        others = {initial[key].tobytes() for key in initial.keys() - weights if is_distinctive(initial[key])}
        samples = self.samples_of(weights).items()
        return {key for key, sample in samples if initial.get(key, sample).tobytes() in others}

    def called_weights(self) -> dict[int, Tensor]:
        """The weights of the model, and of every other module that the loop has called."""
        modules = list(process_hooks().tape.called.values())
        called = (weight for module in modules for weight in module.parameters())
        return {id(weight): weight for weight in (*self.stack.weights.values(), *called)}

    def owners(self, extra: Collection[Tensor] = ()) -> dict[int, nn.Module]:
        """The module that holds each of the model's weights and each of `extra`, by weight id."""
        models = *self.models, *self._other_models(extra)
        modules = (module for model in models for module in model.modules())
        return {id(weight): module for module in modules for weight in self.stack.weights_in(module)}

    def _other_models(self, weights: Iterable[Tensor]) -> list[nn.Module]:
        known = set(map(id, self.stack.weights.values()))
        others = {id(weight): weight for weight in weights if id(weight) not in known}
        return find_models(others, dict(process_hooks().tape.called), {}).models if others else []

    def names_of(self, weights: Iterable[Tensor]) -> list[str]:
        """Names the weights, the recorded model's first. Other modules' get a class prefix if the model is in use."""
        wanted = {id(weight): weight for weight in weights}
        names = self.names_by_id(wanted)
        for weight in self.stack.weights.values():
            wanted.pop(id(weight), None)
        is_in_use = bool(self.models and self.with_gradient(self.stack.weights.values()))
        for model in self._other_models(wanted.values()):
            prefix = f"{type(unwrapped(model)).__name__}." if is_in_use else ""
            for name, weight in named_parameters(model).items():
                if wanted.pop(id(weight), None) is not None:
                    names.append(prefix + name)
        return names + [f"a parameter {list(weight.shape)}" for weight in wanted.values()]

    def names_by_id(self, keys: Collection[int]) -> list[str]:
        return [name for name, weight in self.stack.weights.items() if id(weight) in keys]

    @staticmethod
    def inputs() -> list[Tensor]:
        """The first few input tensors of this step's forward pass."""
        return list(forward_inputs(process_hooks().tape.segment.calls).values())

    @staticmethod
    def last_call(*words: str) -> Call | None:
        """The last top-level call of this step whose name contains one of `words`."""
        for call in reversed(process_hooks().tape.segment.calls):
            name = getattr(call.function, "__name__", type(call.function).__name__).lower()
            if call.state.wants_gradients and any(word in name for word in words):
                return call
        return None

    @staticmethod
    def site_of_forward() -> Site:
        """The line that calls the step's first module."""
        calls = (call for call in process_hooks().tape.segment.calls if call.state.wants_gradients)
        call = next((call for call in calls if call.kind is not Kind.FUNCTION), None)
        return call.site if call else Site()
