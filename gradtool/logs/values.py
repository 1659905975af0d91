"""A chosen column's numbers, and what to do about a cell that is not one."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradtool.errors import DumpError
from gradtool.logs.columns import GRAD_NORM, LOSS, LOSS_SCALE, LR, STEP
from gradtool.logs.formats.source import decoded
from gradtool.logs.numbers import numbers_in
from gradtool.logs.table import Column, Kind, Table
from gradtool.names import counted, shortened
from gradtool.signals import Flags, Floats

_LARGEST_STEP = 2.0**53


def values_of(
    table: Table, quantity: str, name: str, column: Column, notify: Callable[[str], None]
) -> Column:
    """`column` is the part of that name's column that is needed."""
    neighbours = [
        table.columns[other] for kind in (STEP, LOSS, LR, LOSS_SCALE) for other in table.holding(kind)
    ]
    values, faults, cause = numbers_in(
        column, neighbours, counts=quantity in (STEP, LOSS_SCALE), groups=quantity == LR
    )
    if quantity == STEP:  # pandas' word for an empty cell
        values = values.where(~np.isnan(values.cells))
    is_impossible, why = _impossible(quantity, values.cells)
    if is_impossible.any():
        if not len(faults):
            faults, cause = column.where(np.isin(column.rows, values.rows[is_impossible])), why
        values = values.where(~is_impossible)
    for row, open_name in table.open_cells:
        if open_name == name and (quantity != STEP or row in column.rows):
            is_cut = row not in values.rows or (
                table.kind is Kind.PRINTED and _is_shorter(column, values, row)
            )
            where = f"{table.path_of(row)}: {table.place_of(row)}"
            if is_cut:
                notify(f"{where} is cut short, and its {name!r} was left out")
                values, faults = values.where(values.rows != row), faults.where(faults.rows != row)
            else:
                notify(f"{where} has no line end; if a kill cut it, its {name!r} is wrong")
    if len(faults) and table.kind is not Kind.PRINTED:
        row, cell = int(faults.rows[0]), faults.cells[0]
        shown = shortened(repr(decoded(cell) if isinstance(cell, bytes) else float(cell)), 60)
        fault = f"{table.place_of(row)}: {shown} under {name!r} {cause}"
        if quantity != GRAD_NORM or not table.holding(LOSS):
            raise DumpError(table.path_of(row), fault)
        notify(f"{table.path_of(row)}: left out {counted(len(faults), 'cell')}; {fault}")
    return values


def _impossible(quantity: str, values: Floats) -> tuple[Flags, str]:
    advice = "; correct it or delete that row"
    if quantity == STEP:
        return (values != np.floor(values)) | (
            np.abs(values) > _LARGEST_STEP
        ), f"is not a whole number{advice}"
    if quantity == GRAD_NORM:
        return values < 0, f"is negative{advice}"
    if quantity == LOSS:
        return np.zeros(len(values), bool), ""
    return (values < 0) | np.isinf(values), f"is negative or infinite{advice}"


def _is_shorter(column: Column, values: Column, row: int) -> bool:
    """Printed numbers keep their width, so one that is shorter than the last has lost its end."""
    at = int(np.searchsorted(column.rows, row))
    is_finite = np.isfinite(values.cells[values.rows == row]).all()
    return bool(at and is_finite and len(column.cells[at]) < len(column.cells[at - 1]))
