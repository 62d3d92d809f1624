"""Tensor parallelism: one process a rank, each running every batch on its shard of the model.

No rank lives in the caller's process, so a crashed one is an error here and not a hang.
"""

import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from transformers import AutoConfig

from llmconform.providers.core.errors import SetupError
from llmconform.providers.local.engine.batch import Batch, Capacity
from llmconform.providers.local.engine.loading import choose_device
from llmconform.providers.local.hub import loading
from llmconform.providers.local.options import Options


def shared_logits(meeting_place: str, capacity: Capacity) -> torch.Tensor:
    """A row for each slot, in memory that every process which asks for it shares."""
    size = capacity.slots * capacity.vocabulary
    rows = torch.from_file(f"{meeting_place}/logits", shared=True, size=size, dtype=torch.float32)
    return rows.view(capacity.slots, -1)


class ParallelRunner:
    capacity: Capacity

    def __init__(self, name: str, options: Options) -> None:
        options = _checked(name, options)
        self._meeting_place = tempfile.TemporaryDirectory(prefix="llmconform-")
        self._processes: list[subprocess.Popen[bytes]] = []
        self._links: list[Connection] = []
        try:
            for rank in range(options.tensor_parallel):
                self._launch(rank, options)
            self.capacity, on_gpu = self._ask((name, options, self._meeting_place.name))
        except RuntimeError as error:
            raise SetupError(str(error)) from error
        self._logits: torch.Tensor = (
            shared_logits(self._meeting_place.name, self.capacity) if on_gpu is None else on_gpu
        )

    def run(self, batch: Batch) -> torch.Tensor:
        answer = self._ask(batch)
        return self._logits[:answer] if isinstance(answer, int) else torch.from_numpy(answer)

    def close(self) -> None:
        self._logits = torch.empty(0)  # its memory may belong to a rank
        for process in self._processes:
            process.kill()  # a rank has nothing to save, and may be waiting for a dead one
            process.wait()
        for link in self._links:
            link.close()
        self._meeting_place.cleanup()

    def _launch(self, rank: int, options: Options) -> None:
        variables = dict(os.environ, RANK=str(rank), LOCAL_RANK=str(rank))
        variables["WORLD_SIZE"] = str(options.tensor_parallel)
        if sys.platform == "linux":
            variables.setdefault("GLOO_SOCKET_IFNAME", "lo")
            variables.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if options.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""  # transformers shards onto any GPU that it sees
        ours, theirs = socket.socketpair()
        self._links.append(Connection(ours.detach()))
        with theirs:
            command = [sys.executable, "-P", "-m", f"{__package__}.rank", str(theirs.fileno())]
            self._processes.append(
                subprocess.Popen(
                    command, env=variables, pass_fds=[theirs.fileno()], start_new_session=True
                )
            )

    def _ask(self, message: object) -> Any:
        """Sends a message to every rank, and returns the first rank's answer."""
        answers: dict[Connection, Any] = {}
        try:
            for link in self._links:
                link.send(message)
            while pending := [link for link in self._links if link not in answers]:
                ready = wait(pending)
                for link in (link for link in pending if link in ready):
                    answer = answers[link] = link.recv()
                    if isinstance(answer, RuntimeError):
                        raise answer
        except BaseException as error:
            self.close()  # the ranks are out of step for good
            if isinstance(error, EOFError | OSError):
                raise RuntimeError("A tensor-parallel process has ended.") from error
            raise
        return answers[self._links[0]]


def _checked(name: str, options: Options) -> Options:
    ranks, device = options.tensor_parallel, choose_device(options.device).type
    if device == "mps" or os.name != "posix":
        raise SetupError("Tensor parallelism needs CUDA or the CPU, on Linux or macOS.")
    if device == "cuda":
        choose_device(f"cuda:{ranks - 1}")
    with loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or getattr(
        config, "num_attention_heads", 1
    )
    if not config.base_model_tp_plan:
        raise SetupError(f"transformers has no plan for sharding {name}.")
    if heads % ranks:
        raise SetupError(f"tensor_parallel must divide the {heads} key-value heads of {name}.")
    return replace(
        options, device=device, threads=options.threads or max(1, torch.get_num_threads() // ranks)
    )
