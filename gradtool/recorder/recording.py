"""Assembles the recording of one model: a StepMachine and its listeners."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradtool.recorder.audits.auditor import Auditor
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.backup import Backup
from gradtool.recorder.batches import BatchWriter
from gradtool.recorder.curves import NormLogger
from gradtool.recorder.dumps import DumpWriter
from gradtool.recorder.faults import FaultPolicy
from gradtool.recorder.folder import OutputFolder
from gradtool.recorder.hooks.events import Event, TrainingEnded
from gradtool.recorder.incidents import IncidentReporter
from gradtool.recorder.journal import Journal
from gradtool.recorder.live_diagnosis import LiveDiagnosis
from gradtool.recorder.machine import StepMachine
from gradtool.recorder.models import FoundModel
from gradtool.recorder.moving_target import MovingTarget
from gradtool.recorder.nonfinite import NonfinitePolicy
from gradtool.recorder.ranks import RankSync
from gradtool.recorder.run_settings import SettingsListener
from gradtool.recorder.settings import Settings
from gradtool.recorder.stacks import stack_of
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.stacks.unknown import UnknownStackDetector
from gradtool.recorder.step_count import StepCount
from gradtool.recorder.step_fingerprints import FingerprintListener
from gradtool.recorder.step_stability import StabilityListener
from gradtool.recorder.trace.taped_step import nbytes_of
from gradtool.recorder.updates import UpdateCheck
from gradtool.recorder.warn_once import WarnOnce


class Recording:
    def __init__(
        self,
        found: FoundModel,
        settings: Settings,
        warn: WarnOnce,
        count: StepCount,
        optimizers: Iterable[Optimizer] | None = None,
        earlier_buffers: Mapping[int, Tensor] = {},
        on_write: Callable[[str], None] = lambda folder: None,
        watch: UnknownStackDetector | None = None,
        arguments: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        """Raises UsageError if the model cannot be recorded. Without `optimizers`, it measures only at `record`."""
        stack, requested = stack_of(found.whole), os.fspath(settings.folder)
        if watch and not stack.moves_gradients:
            watch.raise_if_gradients_removed(found)
        if settings.per_rank and stack.rank_group.label is not None and len(stack.rank_group.ranks) > 1:
            warn("per_rank is ignored, since this DDP does not span the whole job")
        elif settings.per_rank:
            stack.watch_unreduced_gradients()
        ranks = RankSync(requested, stack.rank_group)
        folder = OutputFolder(requested, ranks, warn, _checkpoint_bytes(stack))
        curves = None if settings.on_norms is None else NormLogger(settings.on_norms, warn)
        self._journal = Journal(
            folder, ranks, warn, curves, on_write, is_new_attempt=count.is_fresh, command=settings.command
        )
        batches = BatchWriter(folder, settings, stack.rank_group.rank, warn, arguments)
        reporter = IncidentReporter(stack, self._journal, batches, folder, ranks, settings, warn)
        backup = Backup(stack, earlier_buffers) if settings.intervenes else None
        updates = UpdateCheck(stack, found.models, settings, reporter, backup)
        policy = FaultPolicy(self._journal, ranks, settings)
        audited = AuditedModel(stack, found.models, ranks, self._journal, count, is_manual=optimizers is None)
        self._auditor = Auditor(audited, policy.report, warn)
        # The order matters: a listener may read what those before it have set on the measurement.
        listeners = (
            DumpWriter(stack, folder, ranks, settings, warn),
            SettingsListener(audited, arguments),
            self._journal,
            updates,
            NonfinitePolicy(stack, found.models, settings, reporter, updates, backup),
            MovingTarget(self._journal),
            self._auditor,
            FingerprintListener(audited),
            StabilityListener(audited, batches, settings),
            policy,
        )
        self.machine = StepMachine(stack, ranks, listeners, warn, count, optimizers)
        audited.optimizers = self.machine.optimizers
        self._journal.on_step = LiveDiagnosis(folder, self._journal, policy, settings, ranks.rank).add
        if optimizers is not None:
            count.resume_with(stack.fingerprint, self._journal.step_after)
        self._warn = warn
        # Before the process group exists, each rank would take the others for separate runs.
        if ranks.rank == 0 and (
            stack.rank_group.rank is not None or os.environ.get("WORLD_SIZE", "1") == "1"
        ):
            folder.claim()

    @property
    def steps(self) -> int:
        """The number of finished steps. For a miswired loop that finishes none, its updates or backward passes."""
        return self.machine.steps or self._auditor.empty_steps

    def handle(self, event: Event) -> None:
        with self._warn.on_errors():
            self.machine.handle(event)

    def close(self, ending: TrainingEnded) -> None:
        try:
            self.handle(ending)
        finally:
            self._journal.close()


def _checkpoint_bytes(stack: PlainStack) -> int:
    """Estimates the size of a checkpoint of the whole model with its optimizer state."""
    size = nbytes_of(list(stack.buffers().values()))
    for weight, shape in zip(stack.weights.values(), stack.whole_shapes().values(), strict=True):
        # Adam's two moments, plus a float32 master copy of a 16-bit weight.
        state = {4: 8, 8: 16}.get(weight.element_size(), 12) * weight.requires_grad
        size += math.prod(shape) * (weight.element_size() + state)
    return size
