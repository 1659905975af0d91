"""AGC for dumps: each gradient row's limit comes from the same row in a file of weights."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from gradtool.dumps.dump import Dump
from gradtool.engines.base import Request
from gradtool.engines.edits import RowScales
from gradtool.engines.rows import RowLayout
from gradtool.errors import DumpError
from gradtool.execution.measure import Norms, measure_tensors
from gradtool.execution.runner import Runner
from gradtool.execution.scan import Scan
from gradtool.names import some_of
from gradtool.ops.pairing import by_shared_name
from gradtool.ops.row_norms import RowNorms
from gradtool.strategies import AGC


class AGCLimits:
    def __init__(self, rule: AGC, weights: Dump) -> None:
        self._rule, self._weights = rule, weights
        self._limits: dict[str, NDArray[Any]] = {}  # by weight name; reused for every step of a run

    def scales(self, runner: Runner, scan: Scan[Any], loss_scale: float) -> list[RowScales | None]:
        """The per-row factors of each gradient in the scan; None for one whose rows are all within their limits."""
        floating = [tensor for tensor in self._weights.tensors if tensor.dtype.encoding]
        gradients, weights = by_shared_name(scan.tensors, floating)
        unmatched = [
            gradient.name
            for name, gradient in gradients.items()
            if name not in weights or weights[name].shape != gradient.shape
        ]
        if unmatched:
            raise DumpError(
                self._weights.path,
                f"has no weights of the same name and shape for {some_of(unmatched)}; leave them out with --exclude",
            )
        new = [weights[name] for name in gradients if weights[name].name not in self._limits]
        summaries = measure_tensors(runner, new, Norms(Request(())))
        if bad := [tensor.name for tensor, summary in zip(new, summaries, strict=True) if summary.nonfinite]:
            raise DumpError(
                self._weights.path, f"holds NaN or Inf in {some_of(bad)}, so AGC cannot use these weights"
            )
        weight_norms = measure_tensors(runner, new, RowNorms())
        self._weights.verify()
        self._limits |= {
            tensor.name: self._rule.limits(norms) for tensor, norms in zip(new, weight_norms, strict=True)
        }
        gradient_norms = measure_tensors(runner, scan.tensors, RowNorms())
        scales = (
            RowScales(self._limits[weights[name].name] * loss_scale, norms, RowLayout.of(tensor.shape))
            for (name, tensor), norms in zip(gradients.items(), gradient_norms, strict=True)
        )
        return [rows if (rows.norms > rows.limits).any() else None for rows in scales]
