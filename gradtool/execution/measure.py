"""Measures stored tensors in one pass: fixed-size pieces are measured in parallel, and merged in a fixed order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

from gradtool.dtypes import DType
from gradtool.dumps.dump import Tensor
from gradtool.engines.base import Bytes, Engine, Request
from gradtool.execution.chunks import Chunk
from gradtool.execution.runner import Runner
from gradtool.execution.stored import load, position_of, stored_chunks, stored_order
from gradtool.formats.header import Slice
from gradtool.summary import PackedSummaries, Summary, merge

Part = TypeVar("Part")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

_MAX_UNMERGED = 32
_TINY_BYTES = 4096
_MAX_UNPACKED = 4096  # with more tensors than this, summaries are packed to save memory


class Measure(Protocol[Part, Result_co]):
    """A per-tensor reduction: measure each piece, merge the partial results, finish. Picklable, for cluster jobs."""

    def chunk_elements(self, engine: Engine, dtype: DType, /) -> int:
        """The most elements that a chunk of this dtype should have."""

    def spans(self, engine: Engine, chunk: Chunk[Slice], /) -> list[Part]: ...

    def merge(self, parts: Sequence[Part], /) -> Part: ...

    def finish(self, tensor: Tensor, whole: Part, /) -> Result_co: ...


def summarize_chunk(
    engine: Engine, chunk: Chunk[Slice], request: Request
) -> tuple[list[Summary], Bytes | None]:
    """Summarizes each tensor piece in a chunk. Also returns its data, unless the engine read the file directly."""
    file, offset = position_of(chunk)
    descriptor = file.descriptor()
    if descriptor and (
        summaries := engine.summarize_file(descriptor.number, offset, chunk.dtype, chunk.spans, request)
    ):
        return summaries, None
    data = load(engine, chunk)
    return engine.summarize(data, chunk.dtype, chunk.spans, request), data


class Norms(NamedTuple):
    """The Measure that gives each tensor's Summary: its norms, and its counts of nonfinite values."""

    request: Request

    def chunk_elements(self, engine: Engine, dtype: DType) -> int:
        return engine.chunk_elements(dtype, small=False)

    def spans(self, engine: Engine, chunk: Chunk[Slice]) -> list[Summary]:
        return summarize_chunk(engine, chunk, self.request)[0]

    def merge(self, parts: Sequence[Summary]) -> Summary:
        return merge(parts, self.request.orders)

    def finish(self, tensor: Tensor, whole: Summary) -> Summary:
        return whole


def measure_tensors(
    runner: Runner, tensors: Sequence[Tensor], measure: Measure[Part, Result]
) -> Sequence[Result]:
    """Returns a result for each tensor, which does not depend on the other tensors measured with it."""
    engine, (slices, numbers) = runner.engine, stored_order(tensors)
    piped = any(piece.file.size is None for piece in slices)
    most = partial(engine.chunk_elements, small=True) if piped else partial(measure.chunk_elements, engine)
    nbytes = sum(tensor.nbytes for tensor in tensors)
    # For tiny local tensors the time goes to Python code, so threads would only contend for the GIL.
    are_tiny = nbytes < _TINY_BYTES * len(slices) and all(piece.file.readers == 1 for piece in slices)
    packed = None
    if isinstance(measure, Norms) and len(tensors) > _MAX_UNPACKED:
        packed = PackedSummaries(len(tensors), measure.request.orders)
    fold = Fold(tensors, measure.merge, measure.finish, packed)
    following, number = iter(numbers), 0
    for chunk, parts in runner.map(
        partial(measure.spans, engine), stored_chunks(slices, most), nbytes, sequential=piped or are_tiny
    ):
        owners = [number := number if start else next(following) for start in chunk.starts]
        fold.add_numbered(owners, chunk.spans, parts)
    return fold.results()


class Fold(Generic[Part, Result]):
    """Merges each tensor's partial results as they arrive, and keeps only the final result of a finished tensor."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        merge: Callable[[Sequence[Part]], Part],
        finish: Callable[[Tensor, Any], Result] = lambda _, whole: whole,
        packed: PackedSummaries | None = None,
    ) -> None:
        """If `packed` is given, the results are stored in it instead of a list."""
        self._tensors, self._merge, self._finish = tensors, merge, finish
        self._unfinished: dict[int, tuple[int, list[Part]]] = {}  # elements left, and partial results
        self._done: Any = packed or [None] * len(tensors)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {tensor.name: number for number, tensor in enumerate(self._tensors)}

    def add(self, names: Iterable[str], spans: Sequence[int], parts: Sequence[Part]) -> None:
        self.add_numbered(map(self._numbers.__getitem__, names), spans, parts)

    def add_numbered(self, numbers: Iterable[int], spans: Sequence[int], parts: Sequence[Part]) -> None:
        for number, count, part in zip(numbers, spans, parts, strict=True):
            tensor = self._tensors[number]
            left, so_far = self._unfinished.pop(number) if number in self._unfinished else (tensor.numel, [])
            so_far.append(part)
            if left == count:
                self._done[number] = self._finish(tensor, self._merge(so_far) if len(so_far) > 1 else part)
            else:
                self._unfinished[number] = (
                    left - count,
                    so_far if len(so_far) < _MAX_UNMERGED else [self._merge(so_far)],
                )

    def results(self) -> Sequence[Result]:
        for number, tensor in enumerate(self._tensors):
            if 0 in tensor.shape:
                self._done[number] = self._finish(tensor, self._merge([]))
        return cast("Sequence[Result]", self._done)
