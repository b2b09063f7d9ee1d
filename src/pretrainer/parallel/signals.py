"""Turning SIGTERM, SIGUSR1 and Ctrl-C into a request to save and leave."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_last_run = False


def declare_last_run() -> None:
    """In a process that ends with its run, a request that comes again must not kill it later."""
    global _last_run
    _last_run = True


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether a signal has come. A second Ctrl-C leaves at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    # A closed terminal, unless under nohup; and a scheduler's warning, unless the host takes it.
    others = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1") if hasattr(signal, name)]
    numbers += [number for number in others if signal.getsignal(number) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            handler = signal.SIG_IGN if received and _last_run else handler
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
