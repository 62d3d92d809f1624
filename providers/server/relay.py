"""Hands a provider's reply to a client, without the provider's keys and in bounded memory."""

import re
from collections.abc import AsyncIterator

from aiohttp import web

from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import Response
from llmconform.providers.redaction import masked_headers, overwrite, spans_for_client

MEDIA_TYPES = re.compile("audio/|video/|application/octet-stream")
HELD_BYTES = 8 * 2**20  # of a plain reply, so that one which breaks off can still become a 502
OVERLAP_BYTES = 2**16  # more than any key takes, however it is escaped


async def relay(response: Response, incoming: web.Request, secrets: set[str]) -> web.StreamResponse:
    known = frozenset(filter(None, secrets))
    headers, status = dict(masked_headers(response.headers, known)), response.status
    content_type = headers.get("content-type", "") if status == 200 else ""
    is_media, is_events = MEDIA_TYPES.match(content_type), "text/event-stream" in content_type
    reads = response.reads
    if known and not is_media:
        reads = masked_reads(reads, known, status, by_line=is_events)
    held = bytearray()
    if is_media or is_events:
        headers.setdefault("cache-control", "no-cache")
    else:
        async for data in reads:
            held += data
            if len(held) > HELD_BYTES:
                break
        else:
            return web.Response(status=status, headers=headers, body=bytes(held))
    outgoing = web.StreamResponse(status=status, headers=headers)
    await outgoing.prepare(incoming)
    if held:
        await outgoing.write(held)
    async for data in reads:
        await outgoing.write(data)
    return outgoing


async def masked_reads(
    reads: AsyncIterator[bytes], secrets: frozenset[str], status: int, *, by_line: bool
) -> AsyncIterator[bytes]:
    """Yields `reads` masked. With `by_line`, only a line that has not ended is held back."""

    def masked(data: bytes) -> bytes:
        spans = spans_for_client(data, secrets, status)
        return bytes(overwrite(data, spans)) if spans else data

    held = bytearray()
    try:
        async for data in reads:
            if end := by_line and max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
                yield masked(bytes(held) + data[:end])
                held.clear()
            held += data[end:]
            if len(held) > HELD_BYTES + OVERLAP_BYTES:
                spans = spans_for_client(whole := bytes(held), secrets, status)
                cut = len(held) - OVERLAP_BYTES
                cut = max([cut, *(end for start, end in spans if start < cut)])
                yield bytes(overwrite(whole, spans)[:cut])
                del held[:cut]
    except TransportError:
        if by_line and held:
            yield masked(bytes(held))
        raise
    if held:
        yield masked(bytes(held))
