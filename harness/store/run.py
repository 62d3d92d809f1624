"""The run folder: a manifest, and append-only JSON Lines that survive any interruption."""

import json
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from importlib.metadata import version
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self, TypedDict, TypeVar

from filelock import FileLock

from llmconform.harness.files import reporting_os_errors, write_file
from llmconform.harness.results import (
    PROBE_CASE,
    Answer,
    CaseResult,
    Finding,
    Level,
    Outcome,
    Timing,
)
from llmconform.harness.store.exchanges import StoredExchanges, row_head
from llmconform.harness.store.upgrade import upgrade_row
from llmconform.harness.waivers import Waiver
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Exchange, dump_exchange, encode_json, load_exchange
from llmconform.providers.core.jsonvalues import Json

FORMAT = 1
MANIFEST = "run.json"
SERVE = "serve"  # the command, as a manifest names it
FIDELITY = "fidelity"  # likewise
TRAFFIC_TABLE = "traffic"  # in which `serve` keeps every exchange
BREACH_TABLE = "breaches"  # in which it lists those that broke a rule
BASELINE_TABLE = "baseline"
READ_BYTES = 2**18  # at a time, since a row may be long
T = TypeVar("T")
Tables = Mapping[str, list[Json]]


@dataclass
class TargetInfo:
    """The facts about a target that a run may publish."""

    name: str  # its label
    kind: str
    model: str | None = None
    embedding_model: str | None = None
    url: str | None = None
    api_key_env: str | None = None
    key_as_bearer: bool = False
    header_names: list[str] = field(default_factory=list)
    query_shown: dict[str, str | None] = field(default_factory=dict)  # None for a private value
    extra_body: Json = field(default_factory=dict)
    options: Json = field(default_factory=dict)
    lacks: list[str] = field(default_factory=list)
    grammar_field: str | None = None
    regex_field: str | None = None
    transport: str = ""
    is_adapter: bool = False
    dialect: str = "chat"
    thinking_tokens: int | None = None  # as its settings state them
    asked: list[str] = field(default_factory=list)  # the adjustments that probing found necessary
    deployment: dict[str, str] = field(default_factory=dict)  # what the server says of itself
    tags: dict[str, str] = field(default_factory=dict)  # what the user says of it, with --tag
    # On a server's first target: each API that was tried and left out, with the reason.
    absent_apis: dict[str, str] = field(default_factory=dict)

    @property
    def deployment_text(self) -> str:
        """Returns the deployment and the tags, as in `vLLM 0.32.0, context window 8192`."""
        facts = dict(self.deployment)
        engine = facts.pop("engine", "")
        release = f"{engine} {facts.pop('version', '')}".strip() if engine else ""
        facts = {key.replace("window", "context window"): value for key, value in facts.items()}
        parts = [release, *map(" ".join, facts.items()), *map("=".join, self.tags.items())]
        return ", ".join(filter(None, parts))


class BenchSettings(TypedDict, total=False):
    """The part of a benchmark's plan that a run keeps."""

    loads: list[Json]
    workloads: list[Json]
    find_rate: bool
    slo: dict[str, float]
    attainment: float
    prices: dict[str, dict[str, float]]
    max_lag_ms: float | None
    processes: int
    ray: bool
    budget: int | None


class RunSettings(TypedDict, total=False):
    """The options that shaped a run. Each command stores only its own."""

    strict: bool
    waivers: list[Json]
    require: list[str]
    every_case: bool  # no option left out any of the built-in cases
    apis: list[str]  # those that were asked for, whether or not the server offers them
    quick: bool
    area: list[str]
    case: list[str]
    skip: list[str]
    clients: list[str]
    paths: list[str]  # of the user's own cases
    schemas: str | None
    examples: int | None
    budget: int | None
    upstream: int  # the port on which the scripted provider stood behind a gateway
    puppet: str  # its folder
    scripts: list[str]
    bench: BenchSettings
    fidelity: Json


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _environment() -> dict[str, str]:
    return {
        "llmconform": version("llmconform"),
        "openai": version("openai"),
        "python": platform.python_version(),
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
    }


@dataclass
class Manifest:
    """The contents of run.json: how a run was started, and whether it finished."""

    command: str  # `check`, `bench`, `fidelity` or `serve`
    targets: list[TargetInfo]
    seed: int = 0
    settings: RunSettings = field(default_factory=RunSettings)
    rules: list[str] = field(default_factory=list)  # the ids that this run could have reported
    left_out: list[str] = field(default_factory=list)  # the cases that its options did not choose
    environment: dict[str, str] = field(default_factory=_environment)
    started: str = field(default_factory=_now)
    finished: str | None = None  # None in a partial run
    rows: dict[str, int] = field(default_factory=dict)  # of each table, counted when it finished
    format: int = FORMAT


class LineSubject(NamedTuple):
    """What one line of a comparison is about, so that a page can link to it."""

    cases: list[str]
    rule: str = ""
    kind: str = ""  # of the fault, under a puppet's rules
    is_new: bool = False


class Section(NamedTuple):
    """One heading of a comparison with a baseline."""

    title: str
    lines: list[str]  # they quote providers, so each format escapes them
    blocks: bool = False  # whether it keeps the gate from passing
    subjects: Sequence[LineSubject] = ()  # one for each line, or none


@dataclass(frozen=True)
class BaselineResult:
    """One provider's comparison with the baseline, already put into words."""

    target: str
    started: str  # the baseline's own date
    status: int  # the exit status of `compare`: 1 for a regression, and 2 if not comparable in full
    sections: list[Section]


def worst_baseline(results: Iterable[BaselineResult]) -> BaselineResult:
    """Returns one that regressed if any did, and otherwise one that is not comparable."""
    return max(results, key=lambda result: (result.status == 1, result.status))


class Run:
    """One run folder. Several processes may append to it at once."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest

    @classmethod
    def create(cls, out: str | Path | None, manifest: Manifest) -> Self:
        """Starts a run in `out`, which must be new or empty, or else under `runs/`."""
        cls.check_unused(out)
        try:
            path = _create_folder(Path(out)) if out else _create_dated_folder(Path("runs"))
        except OSError as error:
            raise SetupError(f"Cannot create {error.filename}: {error.strerror}.") from error
        run = cls(path, manifest)
        run.save_manifest()
        return run

    @staticmethod
    def check_unused(out: str | Path | None) -> None:
        """Raises SetupError if `out` is a folder with anything in it."""
        if out and Path(out).is_dir() and any(Path(out).iterdir()):
            raise SetupError(
                f"{out} is not empty, and a run is never overwritten. Use another --out."
            )

    @classmethod
    def open(cls, path: str | Path) -> Self:
        file = Path(path, MANIFEST)
        if not file.is_file():
            raise SetupError(f"{path} is not a run folder: it has no {MANIFEST}.")
        with reporting_damage(file):
            stored = json.loads(file.read_bytes())
            if stored["format"] > FORMAT:
                raise SetupError(
                    f"{path} is in run format {stored['format']}, and this llmconform reads up to "
                    f"format {FORMAT}. Upgrade llmconform to open it."
                )
            targets = [from_row(TargetInfo, target) for target in stored["targets"]]
            return cls(Path(path), from_row(Manifest, {**stored, "targets": targets}))

    @classmethod
    def open_latest(cls, path: str | Path) -> Self:
        """Returns the run at `path` or, from a folder of runs, the one that started last."""
        inside = [] if Path(path, MANIFEST).exists() else Path(path).glob(f"*/{MANIFEST}")
        runs = [cls.open(file.parent) for file in sorted(inside)] or [cls.open(path)]
        return max(reversed(runs), key=lambda run: run.manifest.started)

    @property
    def partial(self) -> bool:
        """Returns whether the run was interrupted or is still going, so that it passes no gate."""
        return self.manifest.finished is None

    @property
    def identity(self) -> str:
        """Returns text that only this run has, wherever it is copied, and that names no address."""
        first_exchange = next(self.rows("exchanges"), {}).get("id")  # which is random
        return f"{self.manifest.started} {first_exchange or self.path.name}"

    @property
    def release(self) -> str:
        """Returns the version of llmconform that wrote the run."""
        return self.manifest.environment.get("llmconform", "")

    @property
    def strict(self) -> bool:
        return bool(self.manifest.settings.get("strict"))

    @property
    def is_rate_search(self) -> bool:
        return bool(self.manifest.settings.get("bench", {}).get("find_rate"))

    @cached_property
    def waivers(self) -> list[Waiver]:
        return [from_row(Waiver, row) for row in self.manifest.settings.get("waivers", [])]

    def waivers_for(self, target: str) -> list[Waiver]:
        api = next((info.dialect for info in self.manifest.targets if info.name == target), "")
        return [waiver for waiver in self.waivers if waiver.applies_to(target, api)]

    def make_private(self) -> None:
        """Lets only its owner into the folder, before users' own prompts are written to it."""
        try:
            self.path.chmod(0o700)
        except OSError as error:
            raise SetupError(
                f"Cannot make {self.path} readable by its owner alone: {error.strerror}. "
                "Give --out a folder that does not exist yet."
            ) from error

    def as_finished(self) -> "Run":
        """Returns the run as it will be once it has finished, and saves nothing."""
        return Run(self.path, replace(self.manifest, finished=_now()))

    def finish(self) -> None:
        """Marks the run finished, and counts each table's rows so that a short copy is noticed."""
        for path in self.path.glob("*.jsonl"):
            self.manifest.rows[path.stem] = sum(1 for _ in _numbered_lines(path))
        self.manifest.finished = _now()
        self.save_manifest()

    def discard(self) -> None:
        """Deletes a run that stopped before its first request."""
        for name in (MANIFEST, ".lock", "exchanges.jsonl", "results.jsonl"):
            (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def save_manifest(self) -> None:
        write_file(self.path / MANIFEST, json.dumps(asdict(self.manifest), indent=2) + "\n")

    def table(self, name: str) -> Path:
        return self.path / f"{name}.jsonl"

    def rewrite(self, table: str, *rows: Mapping[str, Any]) -> None:
        """Replaces all the rows of a table. It is meant for a small table of running counts."""
        write_file(self.table(table), _lines(rows))

    def append(self, table: str, *rows: Mapping[str, Any]) -> None:
        path, lock = self.table(table), FileLock(self.path / ".lock")
        with reporting_os_errors(f"write to {self.path}"), lock, path.open("ab") as file:
            file.write(_lines(rows))

    def rows(self, table: str) -> Iterator[Json]:
        """Yields the rows of a table, each as today's release would have written it."""
        return (row for _, row in self._parsed_lines(table, partial(self._parse_row, table)))

    def _parse_row(self, table: str, line: bytes) -> Json:
        return upgrade_row(table, json.loads(line), self.release)

    def _parsed_lines(self, table: str, parse: Callable[[bytes], T]) -> Iterator[tuple[int, T]]:
        """Yields each line's offset, with `parse` of it. Raises SetupError on damage."""
        path, found = self.table(table), 0
        for number, offset, line in _numbered_lines(path):
            try:
                parsed = parse(line)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                if self.partial and isinstance(error, ValueError):
                    continue  # an interruption may tear the line being written
                cause = error if isinstance(error, ValueError) else repr(error)
                raise SetupError(f"{path}, line {number} is damaged: {cause}.") from error
            found += 1
            yield offset, parsed
        if found < self.manifest.rows.get(table, 0):
            raise SetupError(self._missing_rows_message(table, found))

    def read(self, table: str, load: Callable[[Json], T], target: str | None = None) -> list[T]:
        """Returns `load` of each row, or of each row of one target. Raises SetupError on damage."""
        with reporting_damage(self.table(table)):
            return [load(row) for row in self.rows(table) if target in (None, row.get("target"))]

    def missing_rows(self, besides: str) -> Iterator[str]:
        """Yields a sentence for each other table that is shorter than when the run finished."""
        for table, written in self.manifest.rows.items():
            found = sum(1 for _ in _numbered_lines(self.table(table)))
            if found < written and table != besides:
                yield self._missing_rows_message(table, found)

    def _missing_rows_message(self, table: str, found: int) -> str:
        path, written = self.table(table), self.manifest.rows[table]
        return f"{path} has {found} of its {written} rows: the copy is incomplete."

    def add_exchange(
        self, exchange: Exchange, target: str, case: str, table: str = "exchanges"
    ) -> None:
        self.append(table, {"target": target, "case": case, **dump_exchange(exchange)})

    def add_result(self, result: CaseResult) -> None:
        self.append("results", asdict(result))

    def results(self) -> list[CaseResult]:
        return self.read("results", load_result)

    def baselines(self) -> dict[str, BaselineResult]:
        """Returns each target's comparison with `--baseline`, by its label."""
        with reporting_damage(f"The baseline table of {self.path}"):
            return {row["target"]: _load_baseline(row) for row in self.rows(BASELINE_TABLE)}

    def probes(self, target: str) -> list[Exchange]:
        """Returns the exchanges of a target's probes, which come first in their table."""
        rows = takewhile(lambda row: row.get("case") == PROBE_CASE, self.rows("exchanges"))
        with reporting_damage(self.table("exchanges")):
            return [load_exchange(row) for row in rows if row.get("target") == target]

    @cached_property
    def exchanges(self) -> StoredExchanges:
        exchanges = StoredExchanges()
        with reporting_damage(self.table("exchanges")):
            for head, load in self.exchange_loaders():
                exchanges.add(head, load)
        return exchanges

    def find_exchange(self, id: str, target: str) -> Exchange | None:
        """Returns an exchange of a target, even one that only an application's traffic holds."""
        if id in self.exchanges.ids_by_target[target]:
            return self.exchanges[id]
        heads = self._parsed_lines(TRAFFIC_TABLE, json.loads if self.partial else row_head)
        offsets = (offset for offset, head in heads if (head["id"], head["target"]) == (id, target))
        return next((self._exchange_at(offset, TRAFFIC_TABLE) for offset in offsets), None)

    def exchange_loaders(self) -> Iterator[tuple[Json, Callable[[], Exchange]]]:
        """Yields each exchange's target and id, with a function that loads it."""
        # A line that a killed process tore can run into the next, and only parsing shows that.
        parse = json.loads if self.partial else row_head
        for offset, head in self._parsed_lines("exchanges", parse):
            yield head, partial(self._exchange_at, offset)

    def _exchange_at(self, offset: int, table: str = "exchanges") -> Exchange:
        with reporting_damage(path := self.table(table)), path.open("rb") as file:
            file.seek(offset)
            return load_exchange(self._parse_row(table, file.readline()))


class AmendedRun(Run):
    """A run with rows that are not in its folder: more of them, or others in a table's place."""

    def __init__(self, run: Run, added: Tables, replaced: Tables | None = None) -> None:
        super().__init__(run.path, run.manifest)
        self._added, self._replaced = added, replaced or {}

    def rows(self, table: str) -> Iterator[Json]:
        yield from self._replaced[table] if table in self._replaced else super().rows(table)
        yield from self._added.get(table, [])

    def exchange_loaders(self) -> Iterator[tuple[Json, Callable[[], Exchange]]]:
        yield from super().exchange_loaders()
        yield from ((row, partial(load_exchange, row)) for row in self._added.get("exchanges", []))


@contextmanager
def reporting_damage(source: str | Path) -> Iterator[None]:
    """Turns an error in loading stored data into a SetupError that calls `source` damaged."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{source} is damaged: {error!r}.") from error


def from_row(cls: type[T], row: Json) -> T:
    """Builds a dataclass, passing over the keys that a later release has added."""
    return cls(**{f.name: row[f.name] for f in fields(cls) if f.name in row})  # type: ignore[arg-type]


def load_result(row: Json) -> CaseResult:
    result = from_row(CaseResult, row)
    result.outcome = Outcome(result.outcome)
    result.findings = [
        from_row(Finding, {**f, "level": Level(f["level"]), "fields": tuple(f["fields"])})
        for f in row["findings"]
    ]
    result.timings = [from_row(Timing, timing) for timing in row["timings"]]
    result.answers = [from_row(Answer, answer) for answer in row["answers"]]
    return result


def _load_baseline(row: Json) -> BaselineResult:
    stored = (Section(*section) for section in row["sections"])
    sections = [one._replace(subjects=[LineSubject(*s) for s in one.subjects]) for one in stored]
    return BaselineResult(row["target"], row["started"], row["status"], sections)


def _lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return b"".join(encode_json(row) + b"\n" for row in rows)


def _numbered_lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """Yields each line that is not blank, after its number and its offset."""
    if path.exists():
        with path.open("rb", buffering=READ_BYTES) as file:
            offset = 0
            for number, line in enumerate(file, 1):
                if not line.isspace():
                    yield number, offset, line
                offset += len(line)


def _create_folder(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    (path / ".lock").touch(exist_ok=False)  # of two runs started together, one loses here
    return path


def _create_dated_folder(parent: Path) -> Path:
    stamp = datetime.now().strftime("%Y-%m-%d-%H%M%S")
    parent.mkdir(exist_ok=True)
    path, attempts = parent / stamp, count(2)
    while True:
        with suppress(FileExistsError):
            path.mkdir()
            return path
        path = parent / f"{stamp}-{next(attempts)}"
