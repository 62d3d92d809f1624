"""What all three HTTP clients do alike: size limits, headers, wording, and sending again."""

from collections.abc import Iterable

from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import Exchange, Failure, FailureKind, Resend

MAX_BODY_BYTES = 64 * 2**20  # after decompression; a stream of 128,000 tokens takes about 40 MiB
MAX_READS = 2**20
MAX_HEAD_BYTES = 100 * 2**10  # httpx's, which cannot be changed
LONG_IDLE = 1.0  # seconds, after which a server may be closing a kept-alive connection
TRIAL = 0.5  # seconds that a server has to close a connection by itself

ReplyKind = tuple[int | None, bool]  # the status, and whether the length was known beforehand


def check_size(size: int, reads: int) -> None:
    if size > MAX_BODY_BYTES:
        raise oversize(MAX_BODY_BYTES)
    if reads > MAX_READS:
        raise TransportError(FailureKind.OVERSIZE, f"the reply passed {MAX_READS:,} reads")


def oversize(limit: int) -> TransportError:
    why = ", far beyond its token limit" if limit < MAX_BODY_BYTES else ""
    return TransportError(FailureKind.OVERSIZE, f"the reply passed {limit / 2**20:.3g} MiB{why}")


def timed_out(exchange: Exchange, seconds: float) -> Failure:
    waited_for = "no reply" if exchange.status is None else "the reply did not end"
    return Failure(FailureKind.TIMEOUT, f"{waited_for} within {seconds:g} s")


def dropped() -> TransportError:
    return TransportError(FailureKind.CUT, "the connection closed without a reply")


def cut_short() -> TransportError:
    return TransportError(FailureKind.CUT, "the connection broke before the reply ended")


def not_http(reason: str) -> TransportError:
    reason = reason.partition("\n")[0].rstrip(":")[:200]
    return TransportError(FailureKind.CUT, f"the reply is not valid HTTP: {reason}")


def folded(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Names in lower case, with the values of a repeated name joined."""
    result: dict[str, str] = {}
    for raw_name, raw_value in headers:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode(errors="replace").strip()
        result[name] = f"{result[name]}, {value}" if name in result else value
    return result


def reply_kind(status: int | None, headers: dict[str, str]) -> ReplyKind:
    return status, "content-length" in headers


class KeepAlive:
    """Tells a server that was closing a connection as we wrote from one that dropped a request.

    Some servers close without notice only after a stream, or after an error, so each kind of
    reply is learned apart. `after` is the kind of a connection's last reply, if it had one.
    """

    def __init__(self) -> None:
        self._stays_open: dict[ReplyKind, bool] = {}
        self._tried: set[ReplyKind] = set()

    def may_reuse(self, after: ReplyKind) -> bool:
        return self._stays_open.get(after, True)

    def wants_trial(self, after: ReplyKind) -> bool:
        """Whether to see, just once, if the server really closes such a connection by itself."""
        wanted = not self.may_reuse(after) and after not in self._tried
        if wanted:
            self._tried.add(after)
        return wanted

    def note_reuse(self, after: ReplyKind) -> None:
        self._stays_open[after] = True

    def excuse(self, after: ReplyKind | None, *, idle: float, waited: float) -> Resend | None:
        """Why a request that got no byte of a reply may go again, once, on a new connection."""
        if waited > LONG_IDLE:  # the server had the request, and worked on it
            return None
        if idle > LONG_IDLE:
            return Resend.IDLE
        if after is None or self._stays_open.get(after):
            return None
        self._stays_open[after] = False  # so this excuse cannot hide a second drop
        return Resend.UNANNOUNCED
