"""The math verifier: math-verify, in a process of its own so that a hopeless comparison can be ended."""

import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from typing import Self, cast

from prm.data.records import Problem
from prm.errors import PRMError
from prm.verifiers.answers import final_answer
from prm.verifiers.base import Verdict
from prm.verifiers.numbers import quantity, same_quantity


class MathVerifier:
    """Undecided when there is no readable answer, or a comparison passes its limit of time or memory."""

    def __init__(self, timeout: float = 5.0, memory_mb: int = 1024) -> None:
        self._limits = str(timeout), str(memory_mb)
        self._worker: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._compare = lru_cache(maxsize=16_384)(self._ask)

    def __call__(self, problem: Problem, response: str) -> Verdict:
        answer = final_answer(response)
        return "undecided" if answer is None or not problem.answer else self.compare(answer, problem.answer)

    def compare(self, answer: str, reference: str) -> Verdict:
        if "=" not in reference:
            answer = re.sub(r"^\$?[A-Za-z] ?(?:=|\\approx|≈) ?([^=$]+)\$?$", r"\1", answer)
        if re.fullmatch(r"-?\d+,\d{1,2}", reference) and quantity(answer):
            reference = reference.replace(",", ".")  # a decimal comma, since one number cannot be a list
        verdict = self._as_written(answer, reference)
        if verdict != "correct" and (core := self._core(answer, reference)) != answer:
            return self._as_written(core, reference)
        return verdict

    def _core(self, answer: str, reference: str) -> str:
        """Without what only restates it: an option's letter, a rounding or its own working."""
        core = re.split(r"\\approx|≈", answer)[0].strip()
        if not _words(reference):
            core = re.sub(r"^(?:\\text\w*\{\([A-E]\) ?\}|\([A-E]\) )(?=.)", "", core).strip()
        aside = re.fullmatch(r"([^()]+) \((?:or )?([^()]+)\)", core)
        if aside and self._as_written(aside[2], aside[1]) == "correct":
            return aside[1]
        # The question may have been how many dozens, or coins.
        counted = re.sub(r" (?:dozens?|quarters)\b", "", core)
        return counted if quantity(counted) else core

    def _as_written(self, answer: str, reference: str) -> Verdict:
        """Plain numbers and words are settled here, and the rest by math-verify."""
        given, expected = quantity(answer), quantity(reference)
        if given and expected:
            same = same_quantity(given, expected)
            return "undecided" if same is None else "correct" if same else "wrong"
        said, meant = _words(answer), _words(reference)
        if answer == reference or (said and said == meant):
            return "correct"
        if said and meant and len(said) == len(meant) == 1:
            return "wrong"
        if said and len(said) > 3 and not given:  # as algebra, "seat" would equal "east"
            return "wrong" if meant and meant not in said.split() else "undecided"
        return self._compare(answer, reference)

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
        """A worker ends itself at its limits. If it is killed from outside, that is no verdict."""
        with self._lock:
            for _ in range(2):
                if self._worker is None or self._worker.poll() is not None:
                    self._start()
                assert self._worker and self._worker.stdin and self._worker.stdout
                print(json.dumps([answer, reference]), file=self._worker.stdin, flush=True)
                if verdict := self._worker.stdout.readline().strip():
                    return cast(Verdict, verdict)
                status = self._worker.wait()
                self.close()
                if status not in (-signal.SIGKILL, -signal.SIGTERM):
                    return "undecided"
        raise PRMError("The answer checker was killed twice in a row. Is the machine out of memory?")

    def _start(self) -> None:
        self.close()
        self._worker = subprocess.Popen(
            # -P keeps the working folder, which may hold a math.py, off the worker's path.
            [sys.executable, "-P", "-m", "prm.verifiers.math_worker", *self._limits],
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


def _words(text: str) -> str | None:
    """An answer that is only words or an option's letter, in one spelling."""
    text = re.sub(r"\\(?:text\w*|mathrm|mathbf)\{([^{}]*)\}", r"\1", text).strip("$*. ")
    if option := re.fullmatch(r"\(([A-Ea-e])\)|\(([A-E])\) .*", text):
        text = option[1] or option[2]
    if re.fullmatch(r"[F-Zf-z]", text):
        return text  # R and r are two variables
    return text.casefold() if re.fullmatch(r"[A-Za-z]+(?:(?:[ ']|(?<=\w\w)-)[A-Za-z]+)*", text) else None
