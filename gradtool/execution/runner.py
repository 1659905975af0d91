"""Runs work on chunks across an engine's threads, and returns the results in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, TypeVar

from gradtool.engines.base import Engine
from gradtool.execution.chunks import Chunk
from gradtool.execution.listener import Listener

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

# Chunks are batched into tasks of this size: dispatching a single chunk costs as much as reducing it.
_TASK_BYTES = 16 << 20
_MAX_TASK_SPANS = 32  # bounds the memory for results that are waiting


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Item = TypeVar("Item", bound=Sized)
Result = TypeVar("Result")


class Runner:
    def __init__(self, engine: Engine, listener: Listener | None = None, threads: int | None = None) -> None:
        self.engine, self.threads = engine, threads or engine.threads
        self.listener = listener or Listener()

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(self.threads, "gradtool")

    def use_threads(self, threads: int) -> None:
        """Increases the thread count. Remote reads mostly wait, so they can use more threads than there are cores."""
        if threads > self.threads:
            self.threads = threads
            self.__dict__.pop("_pool", None)

    def start(self, job: Callable[[Runner], Result], nbytes: int) -> Callable[[], Result]:
        """Gives a whole small job to one thread, and returns a function that waits for it."""
        self.listener.expect(nbytes)
        future = self._pool.submit(job, Runner(self.engine, threads=1))

        def wait() -> Result:
            future.exception()
            self.listener.advance(nbytes)
            return future.result()

        return wait

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item], nbytes: int, *, sequential: bool = False
    ) -> Iterator[tuple[Item, Result]]:
        """Yields (item, work(item)) in order. `nbytes` is the items' total size. `sequential` uses one thread."""
        self.listener.expect(nbytes)
        threads = 1 if sequential or nbytes <= 1 << 20 else self.threads

        def run(task: list[Item]) -> list[Result]:
            with self.engine.lane():
                return [work(item) for item in task]

        tasks = _tasks(items, min(_TASK_BYTES, nbytes // (2 * threads)))
        if threads == 1:
            for task, size in tasks:
                yield from zip(task, run(task), strict=True)
                self.listener.advance(size)
            return
        running: deque[tuple[list[Item], int, Future[list[Result]]]] = deque()
        try:
            while True:
                while len(running) < 2 * threads + 1 and (following := next(tasks, None)):
                    running.append((*following, self._pool.submit(run, following[0])))
                if not running:
                    return
                task, size, future = running[0]
                yield from zip(task, future.result(), strict=True)
                running.popleft()
                self.listener.advance(size)
        finally:
            # After an error or Ctrl-C, no thread may still be writing when the caller cleans up.
            for future in [future for *_, future in running if not future.cancel()]:
                future.exception()


def _tasks(items: Iterable[Item], most_bytes: int) -> Iterator[tuple[list[Item], int]]:
    task: list[Item] = []
    size = spans = 0
    for item in items:
        task.append(item)
        size += item.nbytes
        spans += len(item.spans) if isinstance(item, Chunk) else 1
        if size >= most_bytes or spans >= _MAX_TASK_SPANS:
            yield task, size
            task, size, spans = [], 0, 0
    if task:
        yield task, size
