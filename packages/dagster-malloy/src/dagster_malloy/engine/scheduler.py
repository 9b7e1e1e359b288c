"""Runs a plan's tasks side by side, and reports on the caller's thread."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from graphlib import TopologicalSorter
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from dagster_malloy.engine.plan import Task
from dagster_malloy.engine.progress import Event, Finished, Idle, Skipped, Started, Waiting
from dagster_malloy.engine.results import Outcome

T = TypeVar("T")
Item = TypeVar("Item")

_IDLE_SECONDS = 0.2


class Scheduler:
    """A pool of threads. If the caller is interrupted, `cancel` stops what they are running."""

    def __init__(self, threads: int, cancel: Callable[[], None]) -> None:
        self._threads, self._cancel = threads, cancel
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="malloy")
        self._inbox: SimpleQueue[Waiting | Future[Any]] = SimpleQueue()

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self._cancel()
        self._pool.shutdown()

    def report(self, event: Waiting) -> None:
        """Pass an event to the caller. Any thread may call this."""
        self._inbox.put(event)

    def call(self, function: Callable[[], T]) -> Generator[Event, None, T]:
        """Run one function on a thread of the pool, and yield what it reports meanwhile."""
        future = self._submit(function)
        yield from self._wait()
        return future.result()

    def each(
        self, function: Callable[[Item], T], items: Iterable[Item]
    ) -> Generator[Event, None, list[T]]:
        """Do as `call` does for each item, side by side."""
        futures = [self._submit(function, item) for item in items]
        for _ in futures:
            yield from self._wait()
        return [future.result() for future in futures]

    def schedule(self, tasks: Sequence[Task], work: Callable[[Task], Outcome]) -> Generator[Event]:
        """Run the tasks in a valid order, and skip those that need one which failed.

        A task starts only once the caller has taken the outcomes of all that it needs, so a
        DataFrame is with its IO manager by then.
        """
        graph = TopologicalSorter({task: (*task.needs, *task.follows) for task in tasks})
        graph.prepare()
        ready: list[tuple[Task, Task]] = []  # Each as planned, and what is left of it to run.
        stopped: set[Task] = set()
        running: dict[Future[Outcome], tuple[Task, Task]] = {}
        position, total = 0, sum(bool(task.model) for task in tasks)

        def start_more() -> list[Started]:
            started = []
            while ready and len(running) < self._threads:
                planned, task = ready.pop()
                running[self._submit(work, task)] = planned, task
                started.append(Started(task))
            return started

        while graph.is_active():
            fresh = graph.get_ready()
            for task in reversed(fresh):
                if stopped.intersection(task.needs):
                    stopped.add(task)
                    left = [part for part in task.parts if stopped.isdisjoint(part.needs)]
                    lost = [part for part in task.parts or [task] if part not in left]
                    yield from (Skipped(part) for part in lost if not part.is_empty)
                    if left:
                        ready.append((task, Task.joining(left)))
                        continue
                elif not task.is_empty:
                    ready.append((task, task))
                    continue
                graph.done(task)
            yield from start_more()
            if fresh:
                continue
            future = yield from self._wait()
            (planned, task), outcome = running.pop(future), future.result()
            started = start_more()  # The database works on while the caller records the outcome.
            position += bool(task.model)
            yield Finished(task, outcome, position, total)
            yield from started
            if outcome.stops_downstream:
                stopped.add(planned)
            graph.done(planned)

    def _submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        future = self._pool.submit(function, *arguments)
        future.add_done_callback(self._inbox.put)
        return future

    def _wait(self) -> Generator[Event, None, Future[Any]]:
        timeout: float | None = _IDLE_SECONDS
        while True:
            try:
                item = self._inbox.get(timeout=timeout)
            except Empty:
                timeout = None
                yield Idle()
                continue
            if isinstance(item, Future):
                return item
            timeout = _IDLE_SECONDS
            yield item
