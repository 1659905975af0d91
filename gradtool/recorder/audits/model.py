"""The training as all audits see it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from gradtool.recorder.audits.loaders import Loaders
from gradtool.recorder.audits.samples import Sample, has_nonzero, is_random_like, samples_of
from gradtool.recorder.hooks import setup
from gradtool.recorder.hooks.calls import Kind
from gradtool.recorder.hooks.frames import Site
from gradtool.recorder.journal import Journal
from gradtool.recorder.models import find_models
from gradtool.recorder.process import process_hooks
from gradtool.recorder.ranks import RankSync
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.step_count import StepCount
from gradtool.recorder.trace.calls import Call, given_tensors
from gradtool.training.gradients import named_parameters
from gradtool.training.modules import unwrapped, weights_of


class AuditedModel:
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
        self.optimizers: Collection[Optimizer] = ()  # that train it
        self.is_manual = is_manual  # the loop calls `record`
        self.loaders = Loaders()
        self.first_step = 0  # that of its first update
        self._start = self.samples_of({id(weight): weight for weight in stack.weights.values()})
        self.step = self.updates = 0  # the updates are those of this recording
        self.passes = 0  # backward passes, since the last update
        self.was_read = False  # the script itself has read a gradient of the last pass
        self.is_audited = True  # the step lies in a stretch

    @property
    def held(self) -> dict[int, Tensor]:
        """The weights that its optimizers hold, by id."""
        return weights_of(self.optimizers)

    @staticmethod
    def held_by_any() -> set[int]:
        return set(weights_of(one for one in setup.optimizers if hasattr(one, "param_groups")))

    def samples_of(self, weights: Mapping[int, Tensor]) -> dict[int, Sample]:
        return samples_of({key: self.stack.values_of(weight) for key, weight in weights.items()})

    def with_gradient(self, weights: Iterable[Tensor]) -> list[Tensor]:
        return [weight for weight in weights if self.stack.gradient_of(weight) is not None]

    def has_gradient(self, weights: Iterable[Tensor]) -> bool:
        """Whether any has one that is not 0."""
        return has_nonzero(map(self.stack.gradient_of, weights))

    def weights_under(self, model: nn.Module) -> Iterator[Tensor]:
        return (weight for module in model.modules() for weight in self.stack.weights_in(module))

    def matrices(self) -> set[int]:
        """The ids of the weights of two or more dimensions, though a rank's part may be flat."""
        shapes = zip(self.stack.weights.values(), self.stack.whole_shapes().values(), strict=True)
        return {id(weight) for weight, shape in shapes if len(shape) > 1}

    def are_as_at_the_start(self, weights: Mapping[int, Tensor]) -> bool:
        return all(
            np.array_equal(now, self._start.get(key, ())) for key, now in self.samples_of(weights).items()
        )

    def copies_among(self, weights: Mapping[int, Tensor]) -> set[int]:
        """Those that began equal to another of the model's weights, as a target network's do."""
        others = {
            one.tobytes() for key, one in self._start.items() if key not in weights and is_random_like(one)
        }
        return {
            key
            for key, now in self.samples_of(weights).items()
            if self._start.get(key, now).tobytes() in others
        }

    def called_weights(self) -> dict[int, Tensor]:
        """Its own, and those of every module that the loop has called."""
        called = (one for module in list(process_hooks().tape.called.values()) for one in module.parameters())
        return {id(weight): weight for weight in (*self.stack.weights.values(), *called)}

    def owners(self, weights: Collection[Tensor] = ()) -> dict[int, nn.Module]:
        """By its id, the module that has each of the model's weights, and each of these others."""
        models = *self.models, *self._other_models(weights)
        modules = (module for model in models for module in model.modules())
        return {id(one): module for module in modules for one in self.stack.weights_in(module)}

    def _other_models(self, weights: Iterable[Tensor]) -> list[nn.Module]:
        own = set(map(id, self.stack.weights.values()))
        others = {id(weight): weight for weight in weights if id(weight) not in own}
        return find_models(others, dict(process_hooks().tape.called), {}).models if others else []

    def names_of(self, weights: Iterable[Tensor]) -> list[str]:
        """In the model's order. Another module's weights begin with its class, unless the model is not in use."""
        wanted = {id(weight): weight for weight in weights}
        names = {id(weight): "" for weight in self.stack.weights.values()}
        is_in_use = bool(self.models and self.with_gradient(self.stack.weights.values()))
        for model in self._other_models(wanted.values()):
            prefix = f"{type(unwrapped(model)).__name__}." * is_in_use
            names |= {
                id(one): prefix + name
                for name, one in named_parameters(model).items()
                if id(one) not in names
            }
        unnamed = [f"a parameter {list(weight.shape)}" for key, weight in wanted.items() if key not in names]
        return (
            self.names_by_id(wanted)
            + [name for key, name in names.items() if name and key in wanted]
            + unnamed
        )

    def names_by_id(self, keys: Collection[int]) -> list[str]:
        return [name for name, weight in self.stack.weights.items() if id(weight) in keys]

    @staticmethod
    def inputs() -> list[Tensor]:
        """The first tensors that came from outside into this step's forward pass."""
        return list(given_tensors(process_hooks().tape.segment.calls).values())

    @staticmethod
    def last_call(*words: str) -> Call | None:
        """Of this step's outermost calls, the last that has one of these words in its name."""
        for call in reversed(process_hooks().tape.segment.calls):
            name = getattr(call.function, "__name__", type(call.function).__name__).lower()
            if call.state.wants_gradients and any(word in name for word in words):
                return call
        return None

    @staticmethod
    def site_of_forward() -> Site:
        """Of the step's first module."""
        calls = (call for call in process_hooks().tape.segment.calls if call.state.wants_gradients)
        call = next((one for one in calls if one.kind is not Kind.FUNCTION), None)
        return call.site if call else Site()
