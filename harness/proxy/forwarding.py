"""Passes an application's requests on as they came, and logs each exchange in a run folder."""

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict, dataclass, field, replace

from aiohttp import web

from llmconform.harness.config.targets import label_for_api
from llmconform.harness.proxy.tally import (
    OTHER_ROUTES,
    RouteTally,
    breach_row,
    case_of,
    findings_of,
)
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import classify_failure, expectation, throttle_of
from llmconform.harness.results import Finding
from llmconform.harness.rules.condensed import condensed
from llmconform.harness.sending.sender import target_info
from llmconform.harness.store.run import BREACH_TABLE, TRAFFIC_TABLE, Run, TargetInfo
from llmconform.harness.waivers import apply_waivers
from llmconform.providers.apis import CHAT
from llmconform.providers.config.credentials import names_credential, sent_secrets
from llmconform.providers.core.errors import ApiError, SetupError, TransportError
from llmconform.providers.core.exchange import (
    Endpoint,
    Exchange,
    Failure,
    FailureKind,
    Read,
    Request,
    Response,
)
from llmconform.providers.core.jsonvalues import as_str
from llmconform.providers.http.transport import Prepared
from llmconform.providers.http.websocket import SocketConnection
from llmconform.providers.provider import Provider, record_refusal
from llmconform.providers.redaction import redact
from llmconform.providers.remote import RemoteProvider
from llmconform.providers.server import Forward, api_path, read_body, request_from
from llmconform.providers.translation import TRUNCATED, record_reads

MAX_QUEUED_BYTES = 32 * 2**20  # beyond which new requests wait for the judging
MAX_TRAFFIC_BYTES = 250 * 10**6  # on disk, after which only evidence is kept
SAVE_EVERY = 1.0  # seconds between saves of the counts while more exchanges are waiting
CLIENT_KEY = "API_KEY"  # what a curl line calls the application's own key
SEVERAL_MODELS = "several models"
# These describe one connection, a compression that is undone here, or a page that was let in here.
DROPPED_HEADERS = re.compile(
    r"host|connection|keep-alive|te|trailer|upgrade|expect|proxy-.*|transfer-encoding"
    r"|content-length|(content|accept)-encoding|set-cookie|origin|sec-fetch-.*|access-control-.*"
)
ENDING_BYTES = 2**20  # of a stream too long to keep, in which to see how it ended
LAST_EVENTS = 20  # of those bytes, which are parsed


class TrafficLog:
    """Counts every forwarded request. Judging has a thread of its own, so it holds up no reply."""

    def __init__(
        self,
        run: Run,
        label: str,
        provider: Provider,
        on_finding: Callable[[str, Finding], None],  # given the route, and the count so far
        on_error: Callable[[str], None],
    ) -> None:
        run.make_private()
        self._run, self._label, self._provider = run, label, provider
        self._on_finding, self._on_error = on_finding, on_error
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="llmconform-judge")
        self._tallies: dict[tuple[str, str], RouteTally] = {}
        self._other_routes = RouteTally("", OTHER_ROUTES)  # saved under the first target
        self._queued = self._judged = 0  # bytes; each belongs to one thread
        self._saved_at, self._keeps_all, self._is_complete = 0.0, True, True

    async def wait_for_capacity(self) -> None:
        """Holds up a new request while too many bytes are waiting to be judged."""
        while self._queued - self._judged > MAX_QUEUED_BYTES:
            await asyncio.sleep(0.01)

    def add(
        self, exchange: Exchange, secrets: set[str], has_own_key: bool, silence: float | None = None
    ) -> None:
        """Queues an exchange. If the client left, `silence` is the seconds since the last read."""
        size = 1 + len(exchange.request.encode()) + sum(len(read.data) for read in exchange.reads)
        self._queued += size

        def judge_and_save() -> None:
            try:
                self._judge(redact(exchange, secrets), has_own_key, silence)
            finally:
                self._judged += size
            if self._judged == self._queued or time.monotonic() - self._saved_at > SAVE_EVERY:
                self._save()

        self._thread.submit(judge_and_save).add_done_callback(self._report_error)

    def close(self) -> None:
        """Finishes the run, unless some exchange went unjudged or unwritten."""
        self._thread.shutdown()
        if not self._run.manifest.targets:  # so that its reports have a verdict to show
            self._target(CHAT.name)
        self._save()
        if self._is_complete:
            self._run.finish()

    def _report_error(self, judging: Future[None]) -> None:
        if (error := judging.exception()) and self._is_complete:  # and forwarding goes on
            self._is_complete = False
            self._on_error(str(error) if isinstance(error, SetupError) else repr(error))

    def _judge(self, exchange: Exchange, has_own_key: bool, silence: float | None) -> None:
        reply = condensed(exchange)
        cause = classify_failure(reply, may_overload=self._provider.config.hosted)
        for form in (exchange, reply.exchange):
            form.throttled, form.expect = throttle_of(cause), expectation(cause, known_valid=False)
        if reply.endpoint is None:
            self._other_routes.add(reply, [], silence)
            return
        tally = self._tally_of(reply, has_own_key)
        findings = findings_of(reply, tally, exchange)
        is_evidence = not tally.requests or tally.is_first_breach(findings)
        tally.add(reply, findings, silence)
        if findings and self._keeps_all:
            self._run.append(BREACH_TABLE, breach_row(reply, tally, findings))
        self._store(exchange, tally, is_evidence=is_evidence)
        counted = [tally.findings[finding.kind] for finding in findings]
        for finding in apply_waivers(counted, self._run.waivers_for(tally.target), tally.case):
            self._on_finding(tally.case, finding)

    def _tally_of(self, reply: Reply, has_own_key: bool) -> RouteTally:
        info = self._target(reply.dialect.name)
        before = replace(info)
        if reply.served and reply.reader.generates:
            model = as_str(reply.request.params.get("model")) or info.model
            info.model = model if info.model in (None, model) else SEVERAL_MODELS
        info.api_key_env = CLIENT_KEY if has_own_key else info.api_key_env
        if info != before:
            self._run.save_manifest()
        case = case_of(reply)
        return self._tallies.setdefault((info.name, case), RouteTally(info.name, case))

    def _target(self, dialect: str) -> TargetInfo:
        targets = self._run.manifest.targets
        if not any(info.dialect == dialect for info in targets):
            info = target_info(label_for_api(self._label, dialect), self._provider, dialect)
            targets.append(replace(info, model=None))
            self._run.save_manifest()
        return next(info for info in targets if info.dialect == dialect)

    def _store(self, exchange: Exchange, tally: RouteTally, *, is_evidence: bool) -> None:
        if is_evidence:
            self._run.add_exchange(exchange, tally.target, tally.case)
            self._save()
        if self._keeps_all:
            self._run.add_exchange(exchange, tally.target, tally.case, TRAFFIC_TABLE)
            self._keeps_all = self._run.table(TRAFFIC_TABLE).stat().st_size < MAX_TRAFFIC_BYTES
            if not self._keeps_all:
                self._on_error(
                    f"{TRAFFIC_TABLE}.jsonl has {MAX_TRAFFIC_BYTES // 10**6} MB. Later replies are "
                    "judged, but kept only as the first example of a broken rule."
                )

    def _save(self) -> None:
        tallies = list(self._tallies.values())
        if self._other_routes.requests and self._run.manifest.targets:
            tallies.append(replace(self._other_routes, target=self._run.manifest.targets[0].name))
        results = (tally.result(self._run.waivers_for(tally.target)) for tally in tallies)
        self._run.rewrite("results", *map(asdict, results))
        self._saved_at = time.monotonic()


@dataclass
class Forwarder(Forward):
    """Opens the reply to an incoming request, and logs the exchange when it ends."""

    log: TrafficLog
    checks_keys: bool  # a client's key is then meant for the proxy

    @asynccontextmanager
    async def __call__(self, incoming: web.Request) -> AsyncIterator[Response]:
        await self.log.wait_for_capacity()
        data, provider = await read_body(incoming), self.provider
        opener: AbstractAsyncContextManager[Response]
        if isinstance(provider, RemoteProvider) and not provider.is_adapter:
            # A provider's own key must not open the rest of its account to a client.
            request = request_from(incoming, data, any_path=not provider.has_credentials())
            request, prepared = _unchanged(provider, request, incoming, data, self._passes_keys)
            opener = provider.transmit(prepared)
        else:
            request = provider.with_extra_body(request_from(incoming, data))
            opener = provider.open(request)
        async with self._logged(incoming, request, opener) as response:
            yield response

    async def open_socket(self, incoming: web.Request) -> SocketConnection:
        provider, request = self.provider, Request(Endpoint.RESPONSES, method="GET")
        if not isinstance(provider, RemoteProvider) or provider.is_adapter:
            return await super().open_socket(incoming)
        _, prepared = _unchanged(provider, request, incoming, b"", self._passes_keys)
        try:
            connection = await provider.upgrade(prepared)
        except TransportError as error:  # it counts among the routes that a server may lack
            self.log.add(Exchange(request, failure=error.failure), provider.secrets(), False)
            raise
        connection.headers = _forwarded_headers(connection.headers)
        return connection

    @asynccontextmanager
    async def open_turn(
        self, incoming: web.Request, connection: SocketConnection, request: Request
    ) -> AsyncIterator[Response]:
        await self.log.wait_for_capacity()
        request = self.provider.with_extra_body(request)
        async with self._logged(incoming, request, connection.open(request)) as response:
            yield response

    @property
    def _passes_keys(self) -> bool:
        return not (self.provider.has_credentials() or self.checks_keys)

    @asynccontextmanager
    async def _logged(
        self, incoming: web.Request, request: Request, opener: AbstractAsyncContextManager[Response]
    ) -> AsyncIterator[Response]:
        given = [*incoming.headers.items(), *incoming.query.items()]
        has_own_key = self._passes_keys and any(names_credential(name) for name, _ in given)
        kept = request if request.endpoint else Request(request.path, method=request.method)
        exchange, sent = Exchange(kept, started=time.time()), time.perf_counter()
        monitor, silence = _ReplyMonitor(sent), None
        try:
            async with opener as response:
                exchange.status, exchange.headers = response.status, response.headers
                exchange.head_at, exchange.native = time.perf_counter() - sent, response.native
                reads = monitor.follow(response.reads)
                if request.endpoint:
                    reads = record_reads(reads, exchange, sent, whole=False)
                yield replace(response, headers=_forwarded_headers(response.headers), reads=reads)
            if exchange.failure is TRUNCATED:
                exchange.failure = monitor.bad_ending(exchange) or TRUNCATED
        except ApiError as refusal:
            record_refusal(exchange, refusal, time.perf_counter() - sent)
            raise
        except TransportError as error:
            exchange.failure = error.failure
            raise
        except (asyncio.CancelledError, ConnectionError):
            exchange.failure = Failure(FailureKind.HUNG_UP, "the client hung up")
            silence = monitor.silence()
            raise
        except Exception as error:
            exchange.failure = Failure(FailureKind.CUT, f"the provider raised {error!r}")
            raise
        finally:
            secrets = sent_secrets(given) | self.provider.secrets()
            self.log.add(exchange, secrets, has_own_key, silence)


@dataclass
class _ReplyMonitor:
    """Follows a reply, to tell how long the provider has been silent and how it ended."""

    waiting_since: float | None  # None while it is the application that is slow
    last_reads: deque[bytes] = field(default_factory=deque)

    async def follow(self, reads: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        self.waiting_since, size = time.perf_counter(), 0
        async for data in reads:
            self.waiting_since = None
            self.last_reads.append(data)
            size += len(data)
            while size - len(self.last_reads[0]) > ENDING_BYTES:
                size -= len(self.last_reads.popleft())
            yield data
            self.waiting_since = time.perf_counter()

    def silence(self) -> float:
        return 0.0 if self.waiting_since is None else time.perf_counter() - self.waiting_since

    def bad_ending(self, exchange: Exchange) -> Failure | None:
        """Returns the failure of a stream that ended with an error, or without its last event."""
        events = re.split(rb"\n\r?\n", b"".join(self.last_reads).rstrip())[1:][-LAST_EVENTS:]
        if not (events and Reply(exchange).streamed):  # the last event may be too long to see
            return None
        reads = [Read(None, b"\n\n".join([*events, b""]))]
        ending = Reply(replace(exchange, reads=reads, failure=None))
        if ending.error is not None:
            return Failure(FailureKind.CUT, f"the stream ended with an error: {ending.error}")
        if ending.stopped_short:
            return Failure(FailureKind.CUT, "the stream stopped unfinished")
        return None


def _unchanged(
    provider: RemoteProvider, request: Request, incoming: web.Request, data: bytes, with_keys: bool
) -> tuple[Request, Prepared]:
    """Prepares the client's own bytes and headers, under any that the provider's settings add."""
    request = replace(request, path=api_path(incoming.rel_url.raw_path_qs))
    completed = provider.with_extra_body(request)
    prepared = provider.prepare(completed)
    client_headers = {
        name: value
        for name, value in _forwarded_headers(incoming.headers).items()
        if (with_keys or not names_credential(name)) and name not in provider.headers
    }
    body = data if prepared.body == request.encode() else prepared.body
    return completed, replace(prepared, headers=prepared.headers | client_headers, body=body)


def _forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    lowered = ((name.lower(), value) for name, value in headers.items())
    return {name: value for name, value in lowered if not DROPPED_HEADERS.fullmatch(name)}
