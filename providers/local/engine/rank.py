"""One process of a tensor-parallel model. `parallel` starts it, with a socket to talk over."""

import logging
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from llmconform.providers.local.core.imports import quiet_imports

with quiet_imports():
    import torch
    import torch.distributed
    from transformers.distributed.configuration_utils import DistributedConfig

    from llmconform.providers.local.engine.loading import load_runner
    from llmconform.providers.local.engine.parallel import shared_logits
    from llmconform.providers.local.engine.sampling import synchronize


def _serve(connection: Connection) -> None:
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
    rows = shared_logits(shared_folder, runner.capacity).to(options.device)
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
