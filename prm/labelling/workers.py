"""Where labelling runs: in this process, or on Ray actors."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from prm.labelling.labeller import Labelled
from prm.labelling.setup import LabelSetup, Workers


@contextmanager
def open_workers(setup: LabelSetup) -> Iterator[Workers]:
    if setup.label.workers or setup.label.cluster:
        from prm.labelling.actors import ray_workers  # which needs psutil, unlike a model server

        with ray_workers(setup) as workers:
            yield workers
    elif setup.threaded:
        slots = setup.sampling.server.concurrency
        # The policy closes first, which frees the threads.
        with ThreadPoolExecutor(slots) as threads, setup.open() as label:
            yield Workers(lambda problems: threads.submit(label, problems), slots)
    else:
        with setup.open() as label:
            yield Workers(lambda problems: _finished(label(problems)), 1)


def _finished(results: list[Labelled]) -> Future[list[Labelled]]:
    future: Future[list[Labelled]] = Future()
    future.set_result(results)
    return future
