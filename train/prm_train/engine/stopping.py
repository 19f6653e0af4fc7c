"""Putting off a signal to stop until the work is safe."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Signals(list[int]):
    """The signals to stop that have arrived."""

    at_once = False

    @contextmanager
    def stopping(self, at_once: bool) -> Iterator[None]:
        """Whether a signal raises within the block. That suits work which can be dropped halfway."""
        before, self.at_once = self.at_once, at_once
        try:
            self._raise_if_due()
            yield
        finally:
            self.at_once = before
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self and self.at_once:
            self.at_once = False  # a second signal must not break off the saving
            raise stopped_by(self[0])


@contextmanager
def deferred_signals(
    then: Callable[[], None] = lambda: None, received: Signals | None = None
) -> Iterator[Signals]:
    """A second Ctrl-C does not wait."""
    signals = Signals() if received is None else received

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in signals:
            raise KeyboardInterrupt
        signals.append(number)
        then()
        signals._raise_if_due()

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, note) for n in numbers if main and signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def stopped_by(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
