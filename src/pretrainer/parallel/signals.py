"""Turns SIGTERM, SIGUSR1, SIGHUP and Ctrl-C into a request to save a checkpoint and exit."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_last_run = False


def declare_last_run() -> None:
    """Declare that this process exits when its run ends.

    After a first stop signal, later ones then stay ignored, so that they cannot kill the process
    while it finishes.
    """
    global _last_run
    _last_run = True


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Catch stop signals, and yield a function that returns whether one has arrived.

    A second Ctrl-C raises `KeyboardInterrupt` at once.
    """
    received: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    # SIGHUP means a closed terminal, and SIGUSR1 is a scheduler's warning. Leave them alone if
    # nohup or the calling program has already set a handler.
    optional = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1") if hasattr(signal, name)]
    numbers += [number for number in optional if signal.getsignal(number) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            if received and _last_run:
                handler = signal.SIG_IGN
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
