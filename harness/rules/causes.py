"""Groups of rules whose faults explain others, which then step back for them."""

# Whatever else is wrong with a choice that has one of these, its finish reason is the cause.
MISREPORTED = ["finish.length-when-cut", "finish.unchanged", "schema.finish-reason"]

# JSON that was damaged on its way breaks its schema too, but that is not the cause.
DAMAGED = [*MISREPORTED, "stream.text-incremental", "schema.content"]

GARBLED = [
    *DAMAGED,
    "schema.calls",
    "tool.arguments-string",
    "tool.arguments-encoded-once",
    "tool-stream.arguments-incremental",
    "tool-stream.index",
]

LOST_CALL = ["schema.calls", "finish.reason-has-calls"]
