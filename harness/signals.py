"""Handles the signals that stop a run cleanly: Ctrl-C, a cancelled job and a closed terminal."""

import signal
from collections.abc import Callable
from typing import Any

STOP_SIGNALS = [one for one in signal.Signals if one.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def on_stop(callback: Callable[[], object]) -> dict[signal.Signals, Any]:
    """Calls `callback` on each stop signal, and returns the handlers that it replaced.

    An ignored signal, as under `nohup`, stays ignored.
    """

    def handle(number: int, _: object) -> None:
        if signal.Signals(number).name == "SIGHUP":  # the terminal sends one, and the shell another
            signal.signal(number, signal.SIG_IGN)
        callback()

    active = [stop for stop in STOP_SIGNALS if signal.getsignal(stop) is not signal.SIG_IGN]
    return {stop: signal.signal(stop, handle) for stop in active}


def restore_handlers(handlers: dict[signal.Signals, Any]) -> None:
    for stop, handler in handlers.items():
        if signal.getsignal(stop) is not signal.SIG_IGN:
            signal.signal(stop, handler or signal.SIG_DFL)


def ignore_stop_signals() -> None:
    """Leaves stopping to the parent, since a child process also gets the whole group's signals."""
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
