"""Stands in for SGLang's compiled kernels, which it imports even where it calls none.

`install.py` copies this file into SGLang's environment, as the package `sgl_kernel`.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec

import numpy as np
import torch


def __getattr__(name):
    """Returns a kernel that raises when it is called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not built for this CPU")

    return missing


def assign_req_to_token_pool_cpu(rows, req_to_token, starts, ends, locations, pool_len):
    """Writes each request's new cache locations into its row."""
    at = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        req_to_token[row, start:end] = locations[at : at + end - start].to(req_to_token.dtype)
        at += end - start


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def murmur_hash32(
    seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor
) -> torch.Tensor:
    """Returns MurmurHash3 of each row's seed and position with each column, to sample by seed."""

    def rotated(words, bits):
        return (words << bits) | (words >> (32 - bits))

    seed = seeds.numpy()[:, None]
    state = np.zeros((len(seeds), len(columns)), np.uint32)
    for block in (seed, seed >> 32, positions.numpy()[:, None], columns.numpy()):
        state ^= rotated(block.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotated(state, 13) * 5 + 0xE6546B64
    state ^= 16  # the bytes that were hashed
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return torch.from_numpy(state ^ (state >> 16))


class Submodules(MetaPathFinder, Loader):
    """Makes up any submodule, but for one that SGLang replaces itself if it is missing."""

    def find_spec(self, name, path, target=None):
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(Submodules())
