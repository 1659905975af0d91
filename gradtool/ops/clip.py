"""Clips one dump: measures it, chooses the factors, rewrites it, and checks the result before replacing any file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gradtool.dumps.dump import Dump
from gradtool.dumps.repacked import as_safetensors
from gradtool.dumps.source import Source
from gradtool.engines.base import Request
from gradtool.engines.edits import Edit, RowScales
from gradtool.errors import DumpError, UsageError
from gradtool.execution.context import Context
from gradtool.execution.measure import Norms
from gradtool.execution.scan import Scan, scan_dump
from gradtool.names import shortened, some_of, values_that
from gradtool.ops.destination import Destination
from gradtool.ops.rewrite import Rewrite, Stored
from gradtool.storage.files import reading
from gradtool.storage.in_place import holding_in_place_lock
from gradtool.storage.stores import open_stream, real
from gradtool.storage.urls import is_url
from gradtool.storage.writer import Transaction, is_stream
from gradtool.strategies import Clamp, ClippingResult, NormStrategy, Scale, Strategy, ValueClip
from gradtool.summary import Summary, merge, summed_orders

if TYPE_CHECKING:
    from gradtool.ops.agc_limits import AGCLimits

# Rounding toward zero keeps the stored norm under the limit. But if no value needed rounding, the measured norm
# can exceed it in the last bit. The clip is then retried with the factor lowered by each of these in turn.
_MARGINS = (0.0, 2.0**-49, 2.0**-44, 2.0**-38, 2.0**-30)

Change = Scale | Clamp | RowScales | None


class ClipSettings(NamedTuple):
    strategy: Strategy
    norm_type: float = 2.0  # the order of the reported norms; must equal a norm strategy's own
    nonfinite: str = "refuse"  # or "zero" or "keep"
    nearest: bool = False  # round to nearest instead of toward zero
    units: AGCLimits | None = None  # for AGC


class Clipped(NamedTuple):
    """The result of clipping one tensor, or a whole dump."""

    result: ClippingResult
    nonfinite: int
    underflowed: int  # values that clipping rounded to zero


@dataclass(frozen=True)
class ClipReport:
    """The result of clipping a dump. Norms are unscaled and of the finite entries, or of all entries if `refused`."""

    dump: Dump
    total: Clipped
    tensors: list[Clipped]
    refused: bool = False
    written: tuple[str, ...] = ()


def _refuse_mixed_roles(context: Context, dump: Dump) -> None:
    """Raises if the selected tensors are of different kinds, such as weights and optimizer state."""
    tensors = context.selection.measurable(dump, lambda _: None)
    if len(roles := {role.value for tensor in tensors if (role := dump.role_of(tensor))}) > 1:
        listed = " and ".join(sorted(roles))
        raise DumpError(
            dump.path, f"holds {listed}, which cannot be clipped together; select one kind with --include"
        )


def clip_source(
    context: Context, source: Source, settings: ClipSettings, destination: Destination | None
) -> ClipReport:
    """Clips one dump. With no destination it only reports; in place, it locks the dump first."""
    if destination is None or destination.output is not None:
        return _clip(context, source, settings, destination)
    # A single file is replaced by one atomic rename, so it is safe even without a lock.
    needs_lock = (len(source.files) > 1 or bool(source.indexes)) and not destination.force
    with holding_in_place_lock(
        (*source.files, *source.indexes), context.listener.notify_once, needs_lock=needs_lock
    ):
        return _clip(context, source, settings, destination)


def _clip(
    context: Context, source: Source, settings: ClipSettings, destination: Destination | None
) -> ClipReport:
    notify = context.listener.notify
    dump = context.open(source, seekable=True)
    targets = destination.targets(dump) if destination else {}
    if dump.state:
        _refuse_mixed_roles(context, dump)
        dump = as_safetensors(dump)
    clipping = _Clipping(context, dump, settings)
    nonfinite_names = [tensor.name for tensor, before in clipping.measured if before.nonfinite]
    if nonfinite_names and settings.nonfinite == "refuse":
        notify(
            f"{dump.path}: not clipped: NaN or Inf in {some_of(nonfinite_names)}; "
            "to clip anyway, pass --nonfinite zero or --nonfinite keep"
        )
        return clipping.report({}, refused=True)
    clipping.decide()
    # Output to a stream cannot be undone, so it is checked in a dry run first.
    streaming = any(map(is_stream, targets.values()))
    in_folder = bool(destination and destination.is_folder)
    replaces_input = not streaming and any(real(path) == real(target) for path, target in targets.items())
    for margin in _MARGINS:
        with Transaction(overwrite=bool(destination and destination.overwrite)) as transaction:
            stored, written = clipping.rewrite(margin, transaction, {} if streaming else targets, in_folder)
            if not clipping.within_limits(stored):
                continue
            if streaming:
                stored, written = clipping.rewrite(margin, transaction, targets, in_folder)
            transaction.commit(dump.verify if replaces_input else None, notify)
        report = clipping.report(stored, written=written)
        if report.total.underflowed:
            names = [str(tensor.result.tensor_id) for tensor in report.tensors if tensor.underflowed]
            notify(
                f"{dump.path}: {values_that(report.total.underflowed, 'underflow')} to zero, in {some_of(names)}"
            )
        return report
    raise DumpError(
        dump.path,
        "its dtype has no values small enough to meet the limit, so nothing was written; raise the limit",
    )


class _Clipping:
    """The stages of one dump's clip. The constructor measures the dump."""

    def __init__(self, context: Context, dump: Dump, settings: ClipSettings) -> None:
        self.context, self.dump, self.settings = context, dump, settings
        # Portable sums, so that every engine finds the same factor and writes the same bytes.
        self.request = Request(summed_orders([settings.norm_type]), portable=True)
        self.scan: Scan[Summary] = scan_dump(context, dump, Norms(self.request))
        self.measured = list(zip(self.scan.tensors, self.scan.results, strict=True))
        self.loss_scale = context.loss_scale_of(dump)
        self.changes: dict[str, Change] = {}

    def decide(self) -> None:
        """Chooses each tensor's scale or clamp, into `changes`. An entry of None only zeroes NaN and Inf."""
        try:
            changes = self._changes()
        except UsageError as error:
            raise DumpError(self.dump.path, str(error)) from error
        zeroing = self.settings.nonfinite == "zero"
        for (tensor, before), change in zip(self.measured, changes, strict=True):
            if zeroing and before.nonfinite and not tensor.dtype.float_format.signed:
                raise DumpError(
                    self.dump.path,
                    f"'{shortened(tensor.name)}' is {tensor.dtype.name}, which cannot store 0; use --nonfinite keep",
                )
            if change is not None or (zeroing and before.nonfinite):
                self.changes[tensor.name] = change

    def _changes(self) -> list[Change]:
        strategy, summaries = self.settings.strategy, self.scan.results
        if isinstance(strategy, NormStrategy):
            unscaled = [summary.unscaled(self.loss_scale) for summary in summaries]
            return [*strategy.scales(unscaled, learn=not any(summary.nonfinite for summary in summaries))]
        if isinstance(strategy, ValueClip):
            scaled = ValueClip(strategy.min * self.loss_scale, strategy.max * self.loss_scale)
            clamps = [(scaled.clamp(before), tensor.dtype) for tensor, before in self.measured]
            return [clamp and clamp.within(dtype) for clamp, dtype in clamps]
        assert self.settings.units is not None
        return [*self.settings.units.scales(self.context.runner, self.scan, self.loss_scale)]

    def rewrite(
        self, margin: float, transaction: Transaction, targets: Mapping[str, str], in_folder: bool
    ) -> tuple[dict[str, Stored], tuple[str, ...]]:
        """Writes the clipped files. Returns the measurements of the edited tensors, and the paths written."""
        edits = {
            tensor.name: Edit(
                _with_margin(self.changes[tensor.name], margin),
                self.settings.nearest,
                self.settings.nonfinite if before.nonfinite else None,
            )
            for tensor, before in self.measured
            if tensor.name in self.changes
        }
        rewrite, written = Rewrite(self.context.runner, self.scan.tensors, edits, self.request), []
        for path in targets.values() if in_folder else ():
            transaction.make_folder(os.path.dirname(path))
        for file in sorted(self.dump.files, key=lambda file: file.path):
            target = targets.get(file.path)
            if target == file.disk_path and not rewrite.touches(file):
                target = None  # in place, and unchanged
            with transaction.create(target, mode_of=file.disk_path) if target else nullcontext() as output:
                rewrite.copy(file, output)
            written += [target] if target else []
        for index in (index for index in self.dump.indexes if index in targets):
            with reading(index), open_stream(index) as original:
                text = original.read()
            with transaction.create(targets[index], mode_of=None if is_url(index) else index) as copy:
                copy.write_at(0, text)
            written.append(targets[index])
        self.dump.verify()
        return rewrite.results(), tuple(written)

    def within_limits(self, stored: Mapping[str, Stored]) -> bool:
        """Whether the norms as stored are within their limits, so that a second clip would change nothing."""
        if self.settings.nearest:
            return True
        strategy = self.settings.strategy
        is_joint = isinstance(strategy, NormStrategy) and not strategy.per_tensor
        joint = self._norm(self._summaries_after(stored)) if is_joint else 0.0
        for name, change in self.changes.items():
            after = stored[name]
            if (
                isinstance(change, Scale)
                and (joint if is_joint else self._norm([after.summary])) > change.limit
            ):
                return False
            if isinstance(change, RowScales) and after.rows and (after.rows.values > change.limits).any():
                return False
        return True

    def _summaries_after(self, stored: Mapping[str, Stored]) -> list[Summary]:
        return [
            stored[tensor.name].summary if tensor.name in stored else before
            for tensor, before in self.measured
        ]

    def _norm(self, summaries: Sequence[Summary], *, finite: bool = True) -> float:
        whole = merge([summary.unscaled(self.loss_scale) for summary in summaries], self.request.orders)
        return whole.finite_norm(self.settings.norm_type) if finite else whole.norm(self.settings.norm_type)

    def report(
        self, stored: Mapping[str, Stored], *, refused: bool = False, written: tuple[str, ...] = ()
    ) -> ClipReport:
        strategy, after, tensors = self.settings.strategy, self._summaries_after(stored), []
        clamps_to_zero = isinstance(strategy, ValueClip) and 0 in (strategy.min, strategy.max)
        for (tensor, before), final_summary in zip(self.measured, after, strict=True):
            change = self.changes.get(tensor.name)
            clipped = stored[tensor.name].clamped if isinstance(change, Clamp) else change is not None
            norms = (self._norm([summary], finite=not refused) for summary in (before, final_summary))
            zeroed = final_summary.zeros - before.zeros - (before.nonfinite - final_summary.nonfinite)
            result = ClippingResult(tensor.name, next(norms), next(norms), clipped)
            tensors.append(Clipped(result, before.nonfinite, 0 if clamps_to_zero else max(zeroed, 0)))
        original, final = (
            self._norm(summaries, finite=not refused) for summaries in (self.scan.results, after)
        )
        total = Clipped(
            ClippingResult(
                self.dump.path, original, final, any(tensor.result.was_clipped for tensor in tensors)
            ),
            sum(tensor.nonfinite for tensor in tensors),
            sum(tensor.underflowed for tensor in tensors),
        )
        return ClipReport(self.dump, total, tensors, refused, written)


def _with_margin(change: Change, margin: float) -> Change:
    """The change with its factor divided by 1 + margin."""
    if isinstance(change, Scale):
        return change._replace(norm=change.norm * (1 + margin))
    if isinstance(change, RowScales):
        return change._replace(norms=change.norms * (1 + margin * (change.norms > change.limits)))
    return change
