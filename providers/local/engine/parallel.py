"""Tensor parallelism: one process a rank, each running every batch on its shard of the model.

A rank runs this module as its program, with a socket to talk over. No rank lives in the caller's
process, so a crashed one is an error there and not a hang.
"""

import logging
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from llmconform.providers.core.errors import SetupError
from llmconform.providers.local.core.imports import quiet_imports
from llmconform.providers.local.core.options import Options

with quiet_imports():
    import torch
    import torch.distributed
    from transformers.distributed.configuration_utils import DistributedConfig

    from llmconform.providers.local.core.hub import load_config
    from llmconform.providers.local.engine.loading import choose_device, load_runner
    from llmconform.providers.local.engine.sampling import synchronize
    from llmconform.providers.local.engine.scheduler import Batch, Capacity


def _shared_logits(shared_folder: str, capacity: Capacity) -> torch.Tensor:
    """Returns a row for each slot, in memory that all the processes share."""
    size = capacity.slots * capacity.vocabulary
    rows = torch.from_file(f"{shared_folder}/logits", shared=True, size=size, dtype=torch.float32)
    return rows.view(capacity.slots, -1)


class ParallelRunner:
    capacity: Capacity

    def __init__(self, name: str, options: Options) -> None:
        options = _rank_options(name, options)
        self._shared_folder = tempfile.TemporaryDirectory(prefix="llmconform-")
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        try:
            for rank in range(options.tensor_parallel):
                self._launch(rank, options)
            self.capacity, on_gpu = self._broadcast((name, options, self._shared_folder.name))
        except RuntimeError as error:
            raise SetupError(str(error)) from error
        self._logits: torch.Tensor = (
            _shared_logits(self._shared_folder.name, self.capacity) if on_gpu is None else on_gpu
        )

    def run(self, batch: Batch) -> torch.Tensor:
        answer = self._broadcast(batch)
        return self._logits[:answer] if isinstance(answer, int) else torch.from_numpy(answer)

    def close(self) -> None:
        self._logits = torch.empty(0)  # its memory may belong to a rank
        for process in self._processes:
            process.kill()  # a rank has nothing to save, and may be waiting for a dead one
            process.wait()
        for connection in self._connections:
            connection.close()
        self._shared_folder.cleanup()

    def _launch(self, rank: int, options: Options) -> None:
        variables = dict(os.environ, RANK=str(rank), LOCAL_RANK=str(rank))
        variables["WORLD_SIZE"] = str(options.tensor_parallel)
        if sys.platform == "linux":
            variables.setdefault("GLOO_SOCKET_IFNAME", "lo")
            variables.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if options.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""  # transformers shards onto any GPU that it sees
        parent_end, child_end = socket.socketpair()
        self._connections.append(Connection(parent_end.detach()))
        with child_end:
            command = [sys.executable, "-P", "-m", __name__, str(child_end.fileno())]
            self._processes.append(
                subprocess.Popen(
                    command, env=variables, pass_fds=[child_end.fileno()], start_new_session=True
                )
            )

    def _broadcast(self, message: object) -> Any:
        """Sends a message to every rank, and returns the first rank's answer."""
        answers: dict[Connection, Any] = {}
        try:
            for connection in self._connections:
                connection.send(message)
            while pending := [one for one in self._connections if one not in answers]:
                ready = wait(pending)
                for connection in (one for one in pending if one in ready):
                    answer = answers[connection] = connection.recv()
                    if isinstance(answer, RuntimeError):
                        raise answer
        except BaseException as error:
            self.close()  # the ranks are out of step for good
            if isinstance(error, EOFError | OSError):
                raise RuntimeError("A tensor-parallel process has ended.") from error
            raise
        return answers[self._connections[0]]


def _rank_options(name: str, options: Options) -> Options:
    ranks, device = options.tensor_parallel, choose_device(options.device).type
    if device == "mps" or os.name != "posix":
        raise SetupError("Tensor parallelism needs CUDA or the CPU, on Linux or macOS.")
    if device == "cuda":
        choose_device(f"cuda:{ranks - 1}")
    config = load_config(name).get_text_config()
    query_heads = getattr(config, "num_attention_heads", 1)
    heads = getattr(config, "num_key_value_heads", None) or query_heads
    if not config.base_model_tp_plan:
        raise SetupError(f"transformers has no plan for sharding {name}.")
    if heads % ranks:
        raise SetupError(f"tensor_parallel must divide the {heads} key-value heads of {name}.")
    threads = options.threads or max(1, torch.get_num_threads() // ranks)
    return replace(options, device=device, threads=threads)


def _serve(connection: Connection) -> None:
    """Runs one rank: loads its shard, and then runs each batch that arrives."""
    name, options, shared_folder = connection.recv()
    rank, ranks = int(os.environ["RANK"]), options.tensor_parallel
    if rank:
        logging.disable(logging.WARNING)  # the first rank says the same
    if options.device == "cuda":
        torch.cuda.set_device(rank)
    torch.distributed.init_process_group(
        "nccl" if options.device == "cuda" else "gloo",
        Path(shared_folder, "ranks").as_uri(),
        rank=rank,
        world_size=ranks,
    )
    runner = load_runner(name, options, distributed_config=DistributedConfig(tp_size=ranks))
    rows = _shared_logits(shared_folder, runner.capacity).to(options.device)
    # A CUDA tensor is pickled as a handle to its memory, so the logits never leave the GPU.
    connection.send((runner.capacity, rows if rows.is_cuda and not rank else None))
    with torch.inference_mode():
        while True:
            logits = runner.run(connection.recv())
            connection.send(None if rank else _share_logits(logits, rows))


def _share_logits(logits: torch.Tensor, rows: torch.Tensor) -> object:
    """Writes the logits to the shared rows and returns their count, or an array if too many."""
    if len(logits) > len(rows):
        return logits.float().cpu().numpy()
    rows[: len(logits)] = logits
    synchronize(rows.device)
    return len(logits)


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as parent, suppress(EOFError, ConnectionError):
        try:
            _serve(parent)
        except Exception as failure:
            parent.send(RuntimeError(" ".join(str(failure).split())))
