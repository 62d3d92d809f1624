"""Asks each provider in turn, stores its replies as they come, and scores them."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import NamedTuple

from llmconform.harness.config.targets import Target
from llmconform.harness.fidelity.abilities import Abilities, find_abilities
from llmconform.harness.fidelity.asking import ask
from llmconform.harness.fidelity.assess import assess_recording, compare_sides
from llmconform.harness.fidelity.items import Item, Part
from llmconform.harness.fidelity.plan import FidelityPlan
from llmconform.harness.fidelity.replies import ItemReply
from llmconform.harness.fidelity.store import add_rows, read_side
from llmconform.harness.results import PROBE_CASE
from llmconform.harness.sending.connect import connect_all
from llmconform.harness.sending.loop_thread import LoopThread
from llmconform.harness.sending.sender import Sender, senders_for
from llmconform.harness.store.run import Run
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Exchange

OnProgress = Callable[[str, int, int], None]  # a label, the requests done, and their total
LIGHTER = 3  # the second pass has this many times fewer requests in flight, so other batches


class FidelityEnding(NamedTuple):
    run: Run
    stopped: KeyboardInterrupt | SetupError | None  # what cut it short


def run_fidelity(
    targets: Sequence[Target],
    plan: FidelityPlan,
    open_run: Callable[[], Run],
    on_progress: OnProgress,
    *,
    wait: float = 0,
) -> FidelityEnding:
    """Reaches every target before `open_run`, so that a mistake leaves no folder."""
    stopped = None
    with closing(LoopThread()) as background:
        senders = senders_for(background.enter(connect_all(targets, wait=wait)), plan.budget)
        trials = [background.run(find_abilities(sender)) for sender in senders]
        items = plan.items([abilities for abilities, _ in trials])
        run = open_run()
        run.manifest.targets = [sender.connection.describe() for sender in senders]
        run.manifest.settings = {"fidelity": plan.settings(), "budget": plan.budget}
        run.save_manifest()
        if plan.has_own_prompts:
            run.make_private()
        run.append("items", *map(asdict, items))
        for sender, (abilities, exchanges) in zip(senders, trials, strict=True):
            add_rows(run, "abilities", sender.connection.label, abilities)
            for exchange in [*sender.connection.probes, *exchanges]:
                run.add_exchange(exchange, sender.connection.label, PROBE_CASE)
        for sender, (abilities, _) in zip(senders, trials, strict=True):
            asking = background.submit(_ask_all(sender, abilities, items, plan, run, on_progress))
            try:
                asking.result()
            except (KeyboardInterrupt, SetupError) as error:
                asking.cancel()
                stopped = error
                break
    for info in run.manifest.targets:
        side = read_side(run, info.name)
        if plan.reference:
            scores = compare_sides(items, plan.reference.side, side, plan.bounds)
        else:
            scores = assess_recording(items, side, plan.bounds)
        add_rows(run, "scores", info.name, *scores)
    return FidelityEnding(run, stopped)


async def _ask_all(
    sender: Sender,
    abilities: Abilities,
    items: Sequence[Item],
    plan: FidelityPlan,
    run: Run,
    on_progress: OnProgress,
) -> None:
    label, (first, again) = sender.connection.label, plan.passes(items, abilities)
    done, total = 0, len(first) + len(again)
    shown: set[tuple[Part, str | None]] = set()

    def keep(item: Item, reply: ItemReply, exchange: Exchange | None) -> None:
        nonlocal done
        add_rows(run, "replies", label, reply)
        # All the exchanges would make a reference too large to commit.
        if exchange and (item.part, reply.problem) not in shown:
            shown.add((item.part, reply.problem))
            run.add_exchange(exchange, label, item.id)
        done += 1
        on_progress(label, done, total)

    on_progress(label, done, total)
    await ask(sender, abilities, first, keep, concurrency=plan.concurrency)
    lighter = max(1, plan.concurrency // LIGHTER)
    await ask(sender, abilities, again, keep, concurrency=lighter, repeat=True)
