"""A trace of real requests: when each came, how long it was, and which prefixes it shared."""

import math
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from statistics import fmean, median
from typing import NamedTuple, Self

from llmconform.providers.core.jsonvalues import Json

SHORTEST_PROMPT_TOKENS = 16  # to hold an instruction and words of its own


class TraceRow(NamedTuple):
    at: float  # seconds
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # rows that begin with the same ids begin with the same text
    prompt: Json | None = None  # the body fields, where the request itself was recorded


@dataclass(frozen=True)
class RequestTrace:
    """The rows of a trace, in order of time from 0."""

    rows: list[TraceRow] = field(repr=False)
    block_tokens: float = 0  # 0 if it has no blocks

    @property
    def seconds(self) -> float:
        return self.rows[-1].at

    @property
    def rate(self) -> float:
        return len(self.rows) / max(self.seconds, 1)

    @property
    def largest_tie(self) -> int:
        """Returns the most rows that have the same time."""
        return max(Counter(row.at for row in self.rows).values())

    @property
    def digest(self) -> int:
        """Returns a checksum, which tells whether two runs replayed the same trace."""
        return zlib.crc32(repr([row[:3] for row in self.rows]).encode())

    @cached_property
    def ideal_cached(self) -> list[int]:
        """Returns, for each row, the tokens that a cache which forgets nothing would hold."""
        seen: set[int] = set()
        cached = []
        for row in self.rows:
            prefixes = list(accumulate(row.blocks, lambda key, id: hash((key, id)), initial=0))[1:]
            held = sum(prefix in seen for prefix in prefixes)
            cached.append(min(row.input_tokens, round(held * self.block_tokens)))
            seen.update(prefixes)
        return cached

    def scaled(self, inputs: float, outputs: float) -> Self:
        """Returns it with its lengths multiplied. Blocks scale too, and so keep their share."""
        rows = [
            row._replace(
                input_tokens=max(SHORTEST_PROMPT_TOKENS, round(row.input_tokens * inputs)),
                output_tokens=max(1, round(row.output_tokens * outputs)),
            )
            for row in self.rows
        ]
        return replace(self, rows=rows, block_tokens=self.block_tokens * inputs)

    def with_ties_spread(self) -> Self:
        """Returns it with rows of one time spaced over the usual step of its logger's clock."""
        ties = [(at, len(list(rows))) for at, rows in groupby(row.at for row in self.rows)]
        steps = [later - earlier for (earlier, _), (later, _) in pairwise(ties)]
        tick = median(steps) if steps else 1.0
        return self._with_times(
            [
                at + min(step, tick) * number / count
                for (at, count), step in zip(ties, [*steps, math.inf], strict=True)
                for number in range(count)
            ]
        )

    def with_idle_capped(self, longest: float) -> Self:
        gaps = (min(later.at - earlier.at, longest) for earlier, later in pairwise(self.rows))
        return self._with_times(list(accumulate(gaps, initial=0.0)))

    def _with_times(self, times: list[float]) -> Self:
        rows = [row._replace(at=at) for row, at in zip(self.rows, times, strict=True)]
        return replace(self, rows=rows)

    def description(self) -> str:
        inputs = [row.input_tokens for row in self.rows]
        text = (
            f"The trace has {len(self.rows):,} requests over {self.seconds:,.1f} s, "
            f"{self.rate:,.3g} a second. Prompts average {fmean(inputs):,.0f} tokens and reach "
            f"{max(inputs):,}."
        )
        if self.block_tokens:
            text += (
                f" An ideal cache would serve {sum(self.ideal_cached) / sum(inputs):.1%} of them."
            )
        return text
