"""Plans what a fidelity run will send, and checks every option before anything is sent."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

from llmconform.harness.fidelity.items import (
    KEPT_FIELDS,
    EndpointSupport,
    Item,
    Part,
    builtin_items,
    draw_items,
    user_items,
)
from llmconform.harness.fidelity.options import CONCURRENCY
from llmconform.harness.fidelity.scores import DEFAULT_BOUNDS, FEWEST_PROMPTS, Bounds
from llmconform.harness.fidelity.store import Reference, open_reference
from llmconform.harness.user_files.entries import field_list
from llmconform.harness.user_files.prompt_files import read_prompts
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import Json


@dataclass(frozen=True)
class FidelityPlan:
    reference: Reference | None  # without one, the run is a recording
    prompts: list[Json]  # the user's own
    parts: Sequence[Part]
    seed: int
    bounds: dict[str, Bounds]
    concurrency: int
    budget: int | None
    remarks: list[str]

    @property
    def has_user_prompts(self) -> bool:
        """Returns whether any prompt is a user's own, including those in a reference."""
        if not self.reference:
            return bool(self.prompts)
        built_in = [item.fields for item in builtin_items()]
        return any(item.fields not in built_in for item in self.reference.items)

    def items(self, supports: Sequence[EndpointSupport]) -> list[Item]:
        """Returns the items. A user's prompts are sampled if no provider is repeatable."""
        items = self.reference.items if self.reference else draw_items(builtin_items(), self.seed)
        if self.prompts:  # the built-in samples stay unless the user's prompts are sampled
            own = user_items(self.prompts, sampled=not any(one.is_repeatable for one in supports))
            samples = [item for item in items if item.part is Part.SAMPLED]
            items = own if any(item.part is Part.SAMPLED for item in own) else own + samples
        return [item for item in items if item.part in self.parts]

    def passes(
        self, items: Sequence[Item], support: EndpointSupport
    ) -> tuple[list[Item], list[Item]]:
        """Returns the items of one provider's first pass, and those of its second."""
        asked = [item for item in items if support.can_answer(item.part)]
        if not self.reference:
            return asked, [item for item in reversed(asked) if item.part is not Part.SAMPLED]
        answered = {item.id for item in self.reference.replies.answered(asked)}
        return [item for item in asked if item.id in answered or item.part is Part.SAMPLED], []

    def settings(self) -> Json:
        settings: Json = {"concurrency": self.concurrency}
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
    prompts, remarks = _user_prompts(options) if options.prompts else ([], [])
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
    if not plan.items([EndpointSupport()]):
        raise SetupError("There is no prompt of the kinds that --parts names.")
    return plan


def _user_prompts(options: argparse.Namespace) -> tuple[list[Json], list[str]]:
    """Returns the prompts of `--prompts`, and a remark on any fields that are not sent."""
    prompts, unsent = read_prompts(options.prompts, options.prompt_field)
    items = user_items(prompts, sampled=False)
    if max(sum(item.part is part for item in items) for part in Part) < FEWEST_PROMPTS:
        raise SetupError(
            f"{options.prompts} needs at least {FEWEST_PROMPTS} prompts of one kind (short, long "
            "or with tools), and 64 are better."
        )
    sent = (*KEPT_FIELDS, "max_tokens")
    unsent += dict.fromkeys(key for prompt in prompts for key in prompt if key not in sent)
    remark = f"These fields of the file are not sent: {field_list(unsent)}."
    return prompts, [remark] if unsent else []
