"""Workers on every node of a Ray cluster."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from llmconform.harness.bench.workers.fleet import SILENCE_SECONDS, Handle, WorkerLostError
from llmconform.harness.bench.workers.worker import Worker
from llmconform.providers.core.errors import SetupError, needs_extra

with needs_extra("ray"):
    import ray
    from ray.exceptions import GetTimeoutError, RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

KNOCK_SECONDS = 5


class RayHandle:
    def __init__(self, node: dict[str, Any]) -> None:
        self.name = f"Ray node {node['NodeID'][:8]} at {node['NodeManagerAddress']}"
        placement = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        # It reserves no CPU, so that it never queues behind a model served by the same cluster.
        actor_class: Any = ray.remote(Worker)
        self._actor = actor_class.options(num_cpus=0, scheduling_strategy=placement).remote()

    def ask(self, method: str, *arguments: Any) -> Callable[[], Any]:
        return partial(_wait, self._actor.answer.remote(method, *arguments))

    def close(self) -> None:
        ray.kill(self._actor)


def _wait(answer: Any) -> Any:
    try:
        return ray.get(answer, timeout=SILENCE_SECONDS)
    except GetTimeoutError as error:
        raise WorkerLostError(f"it was silent for {SILENCE_SECONDS} s") from error
    except RayError as error:
        raise WorkerLostError(str(error).strip().splitlines()[-1][:300].rstrip(".")) from error


@contextmanager
def ray_workers(address: str, per_node: int) -> Iterator[list[Handle]]:
    """Joins a running cluster. Nodes without CPUs, as a head node often is, get no worker."""
    _knock(address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SetupError(f"Cannot join the Ray cluster at {address}: {error}") from error
    try:
        every_node = ray.nodes()  # type: ignore[no-untyped-call]
        nodes = [node for node in every_node if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            raise SetupError(f"The Ray cluster at {address} has no node with a CPU.")
        yield [RayHandle(node) for node in nodes for _ in range(per_node)]
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray would try a dead address for minutes, or start a cluster of its own for `local`."""
    if address == "auto":
        return
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        if not (place.hostname and place.port):
            raise ValueError("write it as HOST:PORT, or `auto`")
        socket.create_connection((place.hostname, place.port), KNOCK_SECONDS).close()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SetupError(f"There is no Ray cluster at {address}: {cause}.") from error
