"""The math verifier: math-verify, in a process of its own so that a hopeless comparison can be ended."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Self, cast

from prm.data.records import Problem
from prm.errors import PRMError
from prm.verifiers.answers import final_answer
from prm.verifiers.base import Verdict


class MathVerifier:
    """Undecided when there is no readable answer, or the comparison takes over `timeout` seconds."""

    def __init__(self, timeout: float = 5.0) -> None:
        self._timeout = timeout
        self._worker: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._compare = lru_cache(maxsize=65_536)(self._ask)

    def __call__(self, problem: Problem, response: str) -> Verdict:
        answer = final_answer(response)
        return "undecided" if answer is None else self._compare(answer, problem.answer)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.kill()
            with suppress(BrokenPipeError):
                self._worker.communicate()
            self._worker = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, answer: str, reference: str) -> Verdict:
        with self._lock:
            if self._worker is None or self._worker.poll() is not None:
                self._start()
            assert self._worker and self._worker.stdin and self._worker.stdout
            print(json.dumps([answer, reference]), file=self._worker.stdin, flush=True)
            if verdict := self._worker.stdout.readline().strip():
                return cast(Verdict, verdict)
            self.close()
            return "undecided"

    def _start(self) -> None:
        self.close()
        self._worker = subprocess.Popen(
            # -P keeps this folder, whose math.py would hide Python's own, off the worker's path.
            [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py")), str(self._timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C must not look like a timeout
        )
        assert self._worker.stdout
        if self._worker.stdout.readline().strip() != "ready":
            self.close()
            raise PRMError("The answer checker did not start. It needs: pip install 'stepwise-prm[train]'")
