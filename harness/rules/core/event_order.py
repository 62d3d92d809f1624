"""Checks the order of a stream's events against a table of what may follow what."""

from collections.abc import Iterable

from llmconform.harness.results import Place
from llmconform.harness.rules.core.registry import Breaches, expected

# For each state, the events that may come and the state that each leads to. The first state is
# the start, and one that the table has no row for is an end.
Order = dict[str, dict[str, str]]


def out_of_order(
    order: Order, events: Iterable[tuple[int | None, str]], *, of: str = ""
) -> Breaches:
    """Yields a breach at the first of `events`, each a number and a type, that may not come then.

    Unlisted types may come anywhere. `of` names the item that the events are about.
    """
    known = {kind for moves in order.values() for kind in moves}
    about = f" for {of}" if of else ""
    state, after = next(iter(order)), "first"
    for number, kind in events:
        if kind not in known:
            continue
        moves, place = order.get(state, {}), Place(number, "type")
        if kind not in moves:
            yield expected(f"{' or '.join(moves) or 'nothing'} {after}{about}", kind, place)
            return
        state, after = moves[kind], f"after {kind}"
