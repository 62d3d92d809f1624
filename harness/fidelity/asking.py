"""Puts the items to one provider, several at a time."""

import asyncio
from collections.abc import Callable, Sequence

from llmconform.harness.fidelity.abilities import Abilities
from llmconform.harness.fidelity.items import Item
from llmconform.harness.fidelity.replies import ItemReply
from llmconform.harness.sending.sender import NotSentError, Sender
from llmconform.providers.core.exchange import Exchange
from llmconform.providers.dialects.base import InexpressibleError

Keep = Callable[[Item, ItemReply, Exchange | None], None]


async def ask(
    sender: Sender,
    abilities: Abilities,
    items: Sequence[Item],
    keep: Keep,
    *,
    concurrency: int,
    repeat: bool = False,
) -> None:
    """Gives `keep` an answer for every item, if only one that says why there is none."""
    model, capabilities = sender.connection.provider.config.model, sender.connection.capabilities
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            try:
                request = capabilities.request(abilities.body(item, model, capabilities))
                reply = await sender.send(request, case=item.id)
            except (NotSentError, InexpressibleError) as error:
                keep(item, ItemReply(item.id, repeat, problem=str(error)), None)
            else:
                keep(item, ItemReply.of(item.id, reply, repeat=repeat), reply.exchange)

    workers = [asyncio.create_task(work()) for _ in range(min(concurrency, len(items)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
