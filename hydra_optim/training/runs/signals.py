"""Ctrl-C and SIGTERM, put off until the run has saved."""

import signal
import threading
import time
from typing import Any, Self

# Wrappers such as `timeout` deliver one signal twice, so a repeat counts only after this long.
REPEAT_SECONDS = 0.5


class DeferredSignals:
    """Inside the block a signal only sets `number`. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.number = 0
        self._first_at: float | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                self._handlers[number] = signal.signal(number, self._defer)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _defer(self, number: int, frame: object) -> None:
        if self._first_at is None:
            self.number, self._first_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > REPEAT_SECONDS:
            raise KeyboardInterrupt
