"""What a fidelity run will send, with every option checked before anything is."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llmconform.harness.fidelity.abilities import Abilities
from llmconform.harness.fidelity.items import KEPT_FIELDS, Item, Part, draw, own_items, pool
from llmconform.harness.fidelity.options import CONCURRENCY
from llmconform.harness.fidelity.scores import DEFAULT_BOUNDS, FEWEST_PROMPTS, Bounds
from llmconform.harness.fidelity.store import Reference, open_reference
from llmconform.harness.user_files.entries import field_list
from llmconform.harness.user_files.prompt_files import read_prompts
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import Json


@dataclass(frozen=True)
class FidelityPlan:
    reference: Reference | None = None  # without one, the run is a recording
    prompts: list[Json] = field(default_factory=list)  # the user's own
    parts: Sequence[Part] = tuple(Part)
    seed: int = 0
    bounds: dict[str, Bounds] = field(default_factory=DEFAULT_BOUNDS.copy)
    concurrency: int = CONCURRENCY
    budget: int | None = None
    remarks: list[str] = field(default_factory=list)

    @property
    def has_own_prompts(self) -> bool:
        """Whether any prompt is the user's, as it may also be in a reference."""
        if not self.reference:
            return bool(self.prompts)
        built_in = [item.fields for item in pool()]
        return any(item.fields not in built_in for item in self.reference.items)

    def items(self, abilities: Sequence[Abilities]) -> list[Item]:
        """A user's prompts are sampled if no provider's replies can be compared token by token."""
        if self.reference:
            items = self.reference.items
        elif self.prompts:
            items = own_items(self.prompts, sampled=not any(a.repeats_itself for a in abilities))
            if not any(item.part is Part.SAMPLED for item in items):
                items += [item for item in draw(pool(), self.seed) if item.part is Part.SAMPLED]
        else:
            items = draw(pool(), self.seed)
        return [item for item in items if item.part in self.parts]

    def passes(self, items: Sequence[Item], abilities: Abilities) -> tuple[list[Item], list[Item]]:
        """The items to ask one provider, and those to ask again."""
        asked = [item for item in items if abilities.can_answer(item.part)]
        if not self.reference:
            return asked, [item for item in reversed(asked) if item.part is not Part.SAMPLED]
        answered = {reply.item for reply in self.reference.side.answers(asked)}
        return [item for item in asked if item.id in answered or item.part is Part.SAMPLED], []

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"concurrency": self.concurrency}
        if self.reference:
            info, started = self.reference.info, self.reference.started
            settings["reference"] = {"name": info.name, "model": info.model, "started": started}
        changed = {name: own for name, own in self.bounds.items() if own != DEFAULT_BOUNDS[name]}
        return settings | {"bounds": changed, "own_prompts": bool(self.prompts)}


def fidelity_plan(options: argparse.Namespace) -> FidelityPlan:
    if options.baseline:
        raise SetupError("A fidelity run is compared by --reference, not by --baseline.")
    if options.reference and (options.prompts or options.seed):
        raise SetupError(
            "A comparison sends the reference's own prompts. Give --prompts or --seed when you "
            "record it."
        )
    concurrency, *others = options.concurrency or [CONCURRENCY]
    if others:
        raise SetupError("A fidelity run takes one number for --concurrency.")
    prompts, remarks = _own_prompts(options) if options.prompts else ([], [])
    plan = FidelityPlan(
        reference=open_reference(options.reference) if options.reference else None,
        prompts=prompts,
        parts=[Part(name) for name in options.parts or Part],
        seed=options.seed,
        bounds=DEFAULT_BOUNDS | {name: Bounds(*both) for name, *both in options.bounds},
        concurrency=concurrency,
        budget=options.budget,
        remarks=remarks,
    )
    if not plan.items([Abilities()]):
        raise SetupError("There is no prompt of the kinds that --parts names.")
    return plan


def _own_prompts(options: argparse.Namespace) -> tuple[list[Json], list[str]]:
    prompts, unsent = read_prompts(options.prompts, options.prompt_field)
    items = own_items(prompts, sampled=False)
    if max(sum(item.part is part for item in items) for part in Part) < FEWEST_PROMPTS:
        raise SetupError(
            f"{options.prompts} needs at least {FEWEST_PROMPTS} prompts of one kind (short, long "
            "or with tools), and 64 are better."
        )
    sent = (*KEPT_FIELDS, "max_tokens")
    unsent += dict.fromkeys(key for prompt in prompts for key in prompt if key not in sent)
    remark = f"These fields of the file are not sent: {field_list(unsent)}."
    return prompts, [remark] if unsent else []
