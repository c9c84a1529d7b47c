"""Runs in processes on this machine."""

import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from streamcl.experiment.sweep.job import RETRIES, Job, Outcome, execute


class LocalPool:
    """`concurrent.futures` would end every run when one worker dies."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        #: A worker stops once this is closed. On Windows a signal would kill it unsaved.
        self._watched, self._lifeline = multiprocessing.Pipe(duplex=False)
        self._processes: dict[Connection, multiprocessing.process.BaseProcess] = {}

    def outcomes(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        waiting, idle = deque(jobs), list(self._processes)
        busy: dict[Connection, Job] = {}
        deaths: Counter[object] = Counter()
        while waiting or busy:
            while waiting and len(busy) < self.workers:
                pipe = idle.pop() if idle else self._start()
                busy[pipe] = waiting.popleft()
                with suppress(OSError):  # Its death shows when the pipe is read.
                    pipe.send(busy[pipe])
            for pipe in [pipe for ready in [wait(list(busy))] for pipe in busy if pipe in ready]:
                job = busy.pop(pipe)
                try:
                    outcome = pipe.recv()
                    idle.append(pipe)
                except (EOFError, OSError):
                    (process := self._processes.pop(pipe)).join()
                    outcome = f"its worker died, with exit status {process.exitcode}"
                    deaths[job.folder] += 1
                    if deaths[job.folder] <= RETRIES:
                        waiting.appendleft(job)
                        continue
                yield job, outcome

    def close(self) -> None:
        """A worker in the middle of a run saves it first."""
        self._lifeline.close()
        for pipe in self._processes:
            pipe.close()
        for process in self._processes.values():
            process.join()

    def _start(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self._processes[ours] = process = context.Process(
            target=_work, args=[theirs, self._watched]
        )
        process.start()
        theirs.close()
        return ours


def _work(pipe: Connection, lifeline: Connection) -> None:
    if os.name == "posix":  # Ctrl-C reaches the parent alone, which then stops each worker once.
        os.setpgrp()
    threading.Thread(target=_stop_with_parent, args=[lifeline], daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(execute(pipe.recv()))


def _stop_with_parent(lifeline: Connection) -> None:
    wait([lifeline])
    signal.raise_signal(signal.SIGTERM)
