"""Confirms that each server has loaded the puppet, and gives each of its cases a player."""

from dataclasses import replace

from llmconform.harness.puppet.folder import GREETING, Puppet
from llmconform.harness.puppet.serving import parsers
from llmconform.harness.sending.sender import Connection
from llmconform.harness.store.run import TargetInfo
from llmconform.providers.core.errors import SetupError
from llmconform.suites.client.case_log import CaseLog
from llmconform.suites.puppet.player import Habits, Player
from llmconform.suites.puppet.reader import Reader
from llmconform.suites.puppet.witness import Witness


class Players:
    def __init__(self, folder: str) -> None:
        self._folder, self._puppet = folder, Puppet.open(folder)
        self._habits: dict[str, Habits] = {}

    def __call__(self, target: TargetInfo, log: CaseLog) -> Player:
        if target.name not in self._habits:
            reader = Reader(self._puppet)
            # Ollama has a renderer for some families. For others it takes a Go template of ours.
            is_ollama = target.deployment.get("engine") == "Ollama"
            is_ours = is_ollama and "template" in (
                parsers("ollama", reader.puppet.family.source) or {}
            )
            self._habits[target.name] = Habits(reader, Witness(reader), uses_template=not is_ours)
        return Player(self._habits[target.name], log.transmit, log.store)

    def checked(self, connection: Connection) -> Connection:
        """Returns the connection as a puppet's. Raises SetupError if it serves another model."""
        said = b"".join(probe.body for probe in connection.probes).decode(errors="replace")
        if self._puppet.greeting not in said:
            found = "another puppet" if GREETING.search(said) else "no puppet's greeting"
            raise SetupError(
                f"{connection.label} does not serve the puppet in {self._folder}: its replies hold "
                f"{found}. Start the server on that folder, and again whenever you rebuild it."
            )
        return replace(
            connection,
            capabilities=replace(connection.capabilities, reasoning_budget=0),
            deployment=connection.deployment | {"puppet": self._puppet.name},
        )
