"""Runs `serve --out` in this process, in front of a provider."""

from contextlib import contextmanager
from dataclasses import asdict

import httpx

from llmconform.harness.proxy.forwarding import Forwarder, TrafficLog
from llmconform.harness.store.run import SERVE, Manifest, Run
from llmconform.harness.verdict.summary import summarise
from llmconform.providers import ProviderConfig, create_provider
from llmconform.providers.server import serve
from tests.support.loopback import in_thread

KEY = "sk-application-0123456789abcdef"
HELLO = {"model": "scripted", "messages": [{"role": "user", "content": "Say hello."}]}


class Proxy:
    def __init__(self, folder):
        self.folder, self.findings, self.errors = folder / "run", [], []

    @contextmanager
    def before(self, config, key=None, waivers=()):
        provider = create_provider(
            ProviderConfig(url=config) if isinstance(config, str) else config
        )
        run = Run.create(
            self.folder, Manifest(SERVE, [], settings={"waivers": list(map(asdict, waivers))})
        )
        shown = (lambda _, finding: self.findings.append(finding)), self.errors.append
        log = TrafficLog(run, "up", provider, *shown)
        forward = Forwarder(provider, log, checks_keys=bool(key))
        with (
            in_thread(serve(provider, api_key=key, forward=forward)) as self.url,
            httpx.Client(base_url=self.url, headers={"authorization": f"Bearer {KEY}"}) as http,
        ):
            yield http
        log.close()

    @property
    def summary(self):
        return summarise(Run.open(self.folder))

    @property
    def broken(self):
        return {b.rule: b.count for target in self.summary.targets for b in target.broken}
