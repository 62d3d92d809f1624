"""Keeps credentials out of everything that is stored or shown."""

from llmconform.providers.exchange import Exchange, Read

SHORTEST_SECRET = 8  # a shorter key is a placeholder, and masking it would garble replies


def redact(exchange: Exchange, secrets: set[str]) -> Exchange:
    """Masks each secret that the server echoed, keeping every read's length and time."""
    for secret in secrets:
        if len(secret) < SHORTEST_SECRET:
            continue
        mask = "*" * len(secret.encode())
        exchange.headers = {k: v.replace(secret, mask) for k, v in exchange.headers.items()}
        body, start = exchange.body.replace(secret.encode(), mask.encode()), 0
        for position, (at, data) in enumerate(exchange.reads):
            exchange.reads[position] = Read(at, body[start : start + len(data)])
            start += len(data)
    return exchange
