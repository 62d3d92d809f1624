"""Checks the order of a stream's events against a table of what may follow what."""

from collections.abc import Iterable

from llmconform.harness.results import Place
from llmconform.harness.rules.registry import Breaches, expected

# For each state, the events that may come and the state that each leads to. The first state is
# the start, and one that the table has no row for is an end.
Order = dict[str, dict[str, str]]


def out_of_order(
    order: Order, events: Iterable[tuple[int | None, str]], *, finished: bool, of: str = ""
) -> Breaches:
    """The first departure of `events`, each a number and a type. Unlisted types may come anywhere.

    With `finished` they must also reach an end. `of` names the item that they are about.
    """
    known = {kind for moves in order.values() for kind in moves}
    about = f" for {of}" if of else ""
    state, after, place = next(iter(order)), "first", Place()
    for number, kind in events:
        if kind not in known:
            continue
        moves, place = order.get(state, {}), Place(number, "type")
        if kind not in moves:
            yield expected(f"{' or '.join(moves) or 'nothing'} {after}{about}", kind, place)
            return
        state, after = moves[kind], f"after {kind}"
    if finished and state in order:
        yield expected(f"{' or '.join(order[state])} {after}{about}", "no such event", place)
