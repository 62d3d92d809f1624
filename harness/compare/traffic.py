"""What the gate must know of traces, conversations and the other shapes of load."""

from llmconform.harness.store.stages import StageRow

CACHE_TOLERANCE = 0.05  # of the input tokens; timing and eviction move the share a little
UNSHAPING = ("forced", "prompts")  # the lengths that came are compared instead


def shape_change(old: StageRow, new: StageRow) -> str | None:
    """A setting that makes them different loads. Either may be unknown."""
    before, after = old["shape"], new["shape"]
    if not (before and after):
        return None
    for name in before | after:
        if name not in UNSHAPING and before.get(name) != after.get(name):
            if name == "trace":
                return "the trace, or how it was fitted, changed"
            return f"{name.replace('_', ' ')} changed from {before.get(name)} to {after.get(name)}"
    return None


def cache_loss(old: StageRow, new: StageRow) -> str | None:
    """Only for a workload that is meant to be cached, and a provider that says in both runs."""
    before, after = old["cached_share"], new["cached_share"]
    if before is None or after is None or not new["ideal_cached_share"]:
        return None
    if before - after <= CACHE_TOLERANCE:
        return None
    return f"{after:.1%} of the input was cached, against {before:.1%} in the baseline"
