"""One process of a tensor-parallel model. `parallel` starts it, with a socket to talk over."""

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from llmconform.providers.local.imports import quiet_imports

with quiet_imports():
    import torch
    import torch.distributed
    from transformers.distributed.configuration_utils import DistributedConfig

    from llmconform.providers.local.engine.loading import load_runner


def _serve(link: Connection) -> None:
    name, options, meeting_place = link.recv()
    rank, ranks = int(os.environ["RANK"]), options.tensor_parallel
    if options.device == "cuda":
        torch.cuda.set_device(rank)
    torch.distributed.init_process_group(
        "nccl" if options.device == "cuda" else "gloo",
        Path(meeting_place, "ranks").as_uri(),
        rank=rank,
        world_size=ranks,
    )
    runner = load_runner(name, options, distributed_config=DistributedConfig(tp_size=ranks))
    link.send(runner.capacity)
    with torch.inference_mode():
        while True:
            logits = runner.run(link.recv())
            link.send(None if rank else logits.float().cpu().numpy())


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as parent, suppress(EOFError, ConnectionError):
        try:
            _serve(parent)
        except Exception as failure:
            parent.send(RuntimeError(" ".join(str(failure).split())))
