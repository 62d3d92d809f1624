"""The signals that stop a run in good order: Ctrl-C, a cancelled job and a closed terminal."""

import signal
from collections.abc import Callable
from typing import Any

NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
STOPS: list[signal.Signals] = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]


def on_stop(act: Callable[[], object]) -> dict[signal.Signals, Any]:
    """Gives the handlers that it replaced. An ignored signal, as under `nohup`, stays ignored."""

    def handle(number: int, _: object) -> None:
        if signal.Signals(number).name == "SIGHUP":  # the terminal sends one, and the shell another
            signal.signal(number, signal.SIG_IGN)
        act()

    heeded = [stop for stop in STOPS if signal.getsignal(stop) is not signal.SIG_IGN]
    return {stop: signal.signal(stop, handle) for stop in heeded}


def restore(handlers: dict[signal.Signals, Any]) -> None:
    for stop, handler in handlers.items():
        if signal.getsignal(stop) is not signal.SIG_IGN:
            signal.signal(stop, handler or signal.SIG_DFL)


def leave_stops_to_parent() -> None:
    """For a helper process, which gets what is sent to the whole group, and ends when told to."""
    for stop in STOPS:
        signal.signal(stop, signal.SIG_IGN)
