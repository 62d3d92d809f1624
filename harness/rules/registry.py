"""What a rule is, and the two ways to make one."""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from llmconform.harness.files import read_text
from llmconform.harness.quoting import clip
from llmconform.harness.reply import Reply
from llmconform.harness.results import NOWHERE, Finding, Level, Place
from llmconform.providers.core.errors import SetupError

RULE_ID = re.compile(r"[a-z][a-z0-9-]*(\.[a-z0-9][a-z0-9-]*)+")
LONGEST_MESSAGE = 400
Check = Callable[[Reply], "Iterable[Breach | str] | Breach | str | None"]
Scope = Callable[[Reply], bool]


class Breach(NamedTuple):
    """What a check yields. A bare string does as well, where there is no place to name."""

    message: str
    place: Place = NOWHERE
    fields: tuple[str, ...] = ()


Breaches = Iterator[Breach]


def expected(wanted: str, came: str, place: Place = NOWHERE) -> Breach:
    return Breach(f"expected {wanted}, got {came}", place)


def served(reply: Reply) -> bool:
    return reply.served


class Cause(NamedTuple):
    """A rule for which another steps back, perhaps only where its fault is of a certain kind."""

    rule: str
    when: str = ""  # `explains`, in words
    explains: Scope = lambda reply: True

    def __str__(self) -> str:
        return f"{self.rule} (if {self.when})" if self.when else self.rule


@dataclass(frozen=True, slots=True)
class Rule:
    id: str
    level: Level
    statement: str
    evidence: str
    breaks: str  # what goes wrong in a client
    check: Check | None = None  # None when it takes several requests, and so a case, to see
    on: Scope = served
    unless: tuple[Cause, ...] = ()  # rules that name the cause better, when they break too
    explains: tuple[str, ...] = ()  # and those that step back for this one
    dialects: frozenset[str] | None = None  # None for all

    @property
    def area(self) -> str:
        return self.id.partition(".")[0]

    def finding(self, breach: Breach | str, exchange: str | None = None) -> Finding:
        message, (event, path), fields = Breach(breach) if isinstance(breach, str) else breach
        line = " ".join(clip(message, LONGEST_MESSAGE).splitlines())
        line = line.encode(errors="backslashreplace").decode()
        return Finding(self.id, self.level, line, exchange, event, path, fields=fields)


RULES: dict[str, Rule] = {}


def rule(
    id: str,
    level: Level | str,
    *,
    evidence: str = "",
    breaks: str = "",
    on: Scope = served,
    unless: Iterable[str | Cause] = (),
    explains: Iterable[str] = (),
    dialects: Iterable[str] | None = ("chat",),
) -> Callable[[Check], Check]:
    """Registers a check of every reply for which `on` holds. Its docstring is the statement.

    The check yields a message or a `Breach` for each thing wrong, and the first is reported.
    A rule that reads a reply's own JSON holds in one dialect, so the default is Chat alone.
    """

    def register(check: Check) -> Check:
        statement = " ".join((check.__doc__ or "").split())
        spoken = None if dialects is None else frozenset(dialects)
        causes = tuple(Cause(cause) if isinstance(cause, str) else cause for cause in unless)
        words, links = (statement, evidence, breaks), (causes, tuple(explains))
        _add(Rule(id, _level(id, level), *words, check, on, *links, spoken))
        return check

    return register


shared_rule = partial(rule, dialects=None)


def better_causes(id: str) -> list[Cause]:
    """The rules for which this one steps back."""
    return [
        *RULES[id].unless,
        *(Cause(other.id) for other in RULES.values() if id in other.explains),
    ]


def declare(
    id: str, level: Level | str, statement: str, *, evidence: str = "", breaks: str = ""
) -> Rule:
    """Registers a rule that a case reports under, because one exchange cannot show it."""
    return _add(Rule(id, _level(id, level), statement, evidence, breaks))


def load_rules(path: str) -> None:
    """Runs a user's Python file, so that the rules in it register."""
    try:
        exec(compile(read_text(path), path, "exec"), {"__name__": "user_rules", "__file__": path})
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"Cannot load the rules in {path}: {crash_site(error, path)}") from error


def crash_site(error: Exception, own_file: str | None) -> str:
    """The error, and the last line of `own_file` that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == own_file]
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}."


def _level(id: str, level: Level | str) -> Level:
    try:
        return Level(level.lower())
    except (ValueError, AttributeError):
        raise SetupError(f"Rule {id} has level {level!r}. Use {', '.join(Level)}.") from None


def _add(new: Rule) -> Rule:
    if not RULE_ID.fullmatch(new.id):
        raise SetupError(f"The rule id {new.id!r} is not of the form area.some-name.")
    # A module that is imported twice, as a conftest can be, registers the same rule again.
    if new.id in RULES and RULES[new.id].statement != new.statement:
        raise SetupError(f"There is already a rule {new.id}. Choose another id.")
    RULES[new.id] = new
    return new
