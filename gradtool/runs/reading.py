"""Reads a Run from the files that a training left: journals, dumps, checkpoints and a log."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gradtool.checkpoints.abandoned import Attempts
from gradtool.checkpoints.grouping import checkpoints_of
from gradtool.dtypes import F64
from gradtool.dumps.dump import Dump, SlicedTensor, Tensor
from gradtool.dumps.roles import Role
from gradtool.engines.base import Request
from gradtool.errors import DumpError, FileError, UsageError
from gradtool.execution.context import Context
from gradtool.layers.order import unmatched_entries
from gradtool.logs.columns import QUANTITIES
from gradtool.logs.errors import ONE_AT_A_TIME, SeveralRuns
from gradtool.names import some_of
from gradtool.runs.assembly import assemble
from gradtool.runs.dump_steps import DumpSteps, Place
from gradtool.runs.incidents import Incident
from gradtool.runs.inputs import sort_inputs
from gradtool.runs.journal import JournalReader
from gradtool.runs.log_input import read_run_log
from gradtool.runs.run import Input, Run
from gradtool.runs.snapshot import SNAPSHOT_ORDERS, Snapshot
from gradtool.storage import stores
from gradtool.storage.file_cache import FileCache
from gradtool.summary import summed_orders


@dataclass(frozen=True)
class RunSettings:
    """The options for reading a run."""

    log: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    role: Role | None = None
    order: Sequence[str] | None = None  # tensor names or dotted prefixes, in forward order
    norm_orders: Sequence[float] = ()  # values of p besides 0, 1, 2 and inf
    shards: bool = False
    cached: bool = True
    all_checkpoints: bool = False
    fingerprints: bool = False  # also load the journal's fingerprints, for `compare`

    def __post_init__(self) -> None:
        if unknown := [quantity for quantity in self.columns if quantity not in QUANTITIES]:
            raise UsageError(
                f"a column's quantity must be one of {', '.join(QUANTITIES)}, not {unknown[0]!r}"
            )


class RunReader:
    """Reads a run. To follow a live run, call `read` again: only the new journal lines and dumps are read."""

    def __init__(self, context: Context, paths: Sequence[str], settings: RunSettings) -> None:
        self._context, self._paths, self._settings = context, paths, settings
        self._request = Request(summed_orders([*SNAPSHOT_ORDERS, *settings.norm_orders]))
        flags = (settings.shards, self._request, context.selection, context.engine[:2])
        cache = FileCache(paths, ("dumps", *flags)) if settings.cached else None
        self._checkpoint_cache = FileCache(paths, "checkpoints") if settings.cached else None
        self._dumps = DumpSteps(context, self._request, cache, checks_roles=settings.role is None)
        self._journals: dict[str, tuple[JournalReader, list[Snapshot]]] = {}
        self._journalled: dict[Place, str] = {}

    def read(self, *, live: bool = False) -> tuple[Run, list[FileError]]:
        """The run, and the errors of the inputs that it lacks. With `live`, unfinished files are left for later."""
        settings, errors = self._settings, list[FileError]()
        stores.forget()
        inputs = sort_inputs(self._paths, shards=settings.shards, role=settings.role)
        notify = self._context.listener.notify_once if live else self._context.listener.notify
        # The log comes first, so that a wrong --column fails before a long scan.
        log = read_run_log(inputs, self._paths, settings.log, settings.columns, notify, live=live)
        for path in inputs.journals:
            try:
                self._read_journal(path, live)
            except SeveralRuns:
                raise
            except FileError as error:
                errors.append(error)
        self._dumps.read(inputs.dumps, self._journalled, errors, live=live)
        if not (live or log or inputs.journals):
            errors += [_nothing_found(source.error) for source in inputs.empty_folders if source.error]
        dumps = [
            snapshot for place, snapshot in self._dumps.snapshots.items() if place not in self._journalled
        ]
        journals = [self._rescaled(snapshots) for _, snapshots in self._journals.values()]
        run = assemble(journals, self._rescaled(dumps), log, settings.order)
        saved_state = inputs.saved_state | self._dumps.not_gradients
        readers = [reader for reader, _ in self._journals.values()]
        run = replace(
            run,
            inputs=[
                *(Input(path, "log") for path in run.logging.paths),
                *(
                    Input(path, "journal")
                    for path, (reader, steps) in self._journals.items()
                    if steps or reader.incidents or reader.faults
                ),
                *(Input(snapshot.path, Role.GRADIENTS.value) for snapshot in dumps),
                *(Input(source.path, role.value) for source, role in saved_state.items()),
            ],
            resumed_at=sorted({*run.resumed_at, *(step for reader in readers for step in reader.resumed_at)}),
            incidents=self._incidents(),
            faults=[fault for reader in readers for fault in reader.faults],
            logging=run.logging.marked({mark for reader in readers for mark in reader.marks}),
            settings=next((reader.settings for reader in readers if reader.settings), {}),
            reads_all_checkpoints=settings.all_checkpoints,
            dumped_steps=self._dumps.steps,
            row_norms=self._dumps.row_norms,
        )
        attempts, by_epoch = _attempts_of(run), run.logging.unit == "epoch"
        checkpoints = checkpoints_of(
            self._context, saved_state, attempts, self._checkpoint_cache, by_epoch=by_epoch
        )
        run = replace(run, checkpoints=checkpoints)
        self._note_mismatches(run)
        for folder in inputs.second_runs:
            self._context.listener.notify_once(
                f"a concurrent run was recorded apart from this one, and is not read: {folder}"
            )
        return run, errors

    def _incidents(self) -> list[Incident]:
        """The incidents of all ranks, by step.

        A journal without steps cannot show a resume, so its `exit` incident counts only at the run's last step.
        """
        last = max((steps[-1].step for _, steps in self._journals.values() if steps), default=None)
        found = {
            (incident.step, incident.kind, incident.rank): incident
            for reader, steps in self._journals.values()
            for incident in reader.incidents
            if steps
            or last is None
            or (incident.step <= last + 1 and (incident.action != "exit" or incident.step >= last))
        }
        return sorted(found.values(), key=lambda incident: (incident.step, not incident.is_located))

    def _read_journal(self, path: str, live: bool) -> None:
        if self._request.orders != SNAPSHOT_ORDERS:
            raise UsageError(
                f"{path} holds the norms for p = 0, 1, 2 and inf only; for another p, give the dumps"
            )
        new_reader = JournalReader(
            path, self._context.listener.notify, fingerprints=self._settings.fingerprints
        )
        reader, snapshots = self._journals.setdefault(path, (new_reader, []))
        new = self._filtered(reader.read(live=live))
        places = dict.fromkeys(((snapshot.step, snapshot.rank) for snapshot in new), path)
        if other := next(
            (self._journalled[at] for at in places if self._journalled.get(at, path) != path), None
        ):
            raise SeveralRuns(path, f"repeats the steps of another journal, {other}; {ONE_AT_A_TIME}")
        self._journalled |= places
        snapshots += new

    def _filtered(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        """Applies the tensor filters, such as --include, to a journal's steps."""
        selection, kept = self._context.selection, {}
        if not selection.filters:
            return snapshots
        for layout, path in {snapshot.layout: snapshot.path for snapshot in snapshots}.items():
            tensors: list[Tensor] = [
                SlicedTensor(name, F64, shape, ())
                for name, shape in zip(layout.names, layout.shapes, strict=True)
            ]
            dump = Dump(path, tensors, ())
            names = {tensor.name for tensor in selection.filtered(dump, self._context.listener.notify)}
            positions = [at for at, name in enumerate(layout.names) if name in names]
            kept[layout] = layout.subset(positions), positions
        return [snapshot.subset(*kept[snapshot.layout]) for snapshot in snapshots]

    def _rescaled(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        if not (scale := self._context.loss_scale):
            return snapshots
        return [replace(snapshot, loss_scale=scale) for snapshot in snapshots]

    def _note_mismatches(self, run: Run) -> None:
        notify = self._context.listener.notify_once
        if run.precision.overruled:
            notify("the gradients look unscaled already, so the log's loss scale is not divided out")
        if not run.logging.is_joined:
            notify(
                f"{run.logging.paths[0]}: its rows cannot be matched with the gradients' steps; diagnose it separately"
            )
        if run.gradients and (
            unmatched := unmatched_entries(run.gradients.tensors.names, self._settings.order or ())
        ):
            notify(f"--order: no tensor matches {some_of(unmatched)}")
        if len(run.attempts) > 1:
            starts = some_of(list(dict.fromkeys(attempt.first_step for attempt in run.attempts[1:])))
            hint = ", but `gradtool compare` takes separate runs" * run.has_restarted_in_another_log
            notify(f"the steps go back to {starts}, as after a resume; only the last attempt counts{hint}")
        elif sum(len(snapshots) for _, snapshots in self._journals.values()) > len(self._journalled):
            notify("a step is recorded twice, as after a resume; the later record is used")


def _attempts_of(run: Run) -> Attempts:
    return Attempts(
        run.attempts,
        int(np.diff(run.axis[-3:]).max(initial=1)),
        [signals["loss"] for signals in run.logging.attempts if signals.get("loss")],
        [source.path for source in run.inputs if source.role in ("log", "journal")],
    )


def _nothing_found(error: DumpError) -> DumpError:
    return DumpError(error.path, error.cause.replace("holds no ", "holds no log, no journal and no ", 1))
