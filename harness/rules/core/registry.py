"""Defines a rule, and the two ways to register one: `rule` and `declare`."""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple

from llmconform.harness.files import read_text
from llmconform.harness.reply import Reply
from llmconform.harness.results import BY_CASE, GENERAL, NOWHERE, Finding, Level, Place
from llmconform.harness.wording import clip
from llmconform.providers.core.errors import SetupError

RULE_ID = re.compile(r"[a-z][a-z0-9-]*(\.[a-z0-9][a-z0-9-]*)+")
MAX_MESSAGE_CHARACTERS = 400
LAST_KEY = re.compile(r"([A-Za-z_]\w*)(\[\d+\])*$")
# The model's output has other keys in a stream, where a fault in it is still the same fault.
OUTPUT_KEYS = frozenset(
    [
        "arguments",
        "choices",
        "content",
        "content_block",
        "delta",
        "input",
        "item",
        "message",
        "output",
        "partial_json",
        "response",
        "text",
        "tool_calls",
    ]
)

# What every provider must have. A rule's `feature` is one of these, or an optional `Feature`.
STREAMING = "streaming"
USAGE = "usage"
ERRORS = "errors"


class Harm(Enum):
    """What a breach damages. Reports rank findings by this weight times their number of cases."""

    OUTPUT = 10.0  # a request, an answer or a call is lost or wrong, whatever the client
    CLIENTS = 1.0  # some clients fail, or a setting is ignored
    RECORDS = 0.001  # only counts, ids or the wording of errors are wrong


class Change(NamedTuple):
    """One value that differs between the two sides of a gateway, with each side quoted."""

    field: str  # the name that a waiver knows it by
    path: str
    sent: str
    arrived: str


class Breach(NamedTuple):
    """One thing that a check found wrong. A bare string will do if there is no place to name."""

    message: str
    place: Place = NOWHERE
    fields: tuple[str, ...] = ()
    # Waivers store this name, so it never changes and holds nothing that a model chose.
    fault: str | None = None  # None to name it after the field at `place`
    level: Level | None = None  # None for its rule's
    changes: tuple[Change, ...] = ()  # the first in each of `fields`


Breaches = Iterator[Breach]
CheckResult = Iterable[Breach | str] | Breach | str | None
Check = Callable[[Reply], CheckResult]
Scope = Callable[[Reply], bool]


def expected(wanted: str, got: str, place: Place = NOWHERE, fault: str | None = None) -> Breach:
    return Breach(f"expected {wanted}, got {got}", place, fault=fault)


def served(reply: Reply) -> bool:
    return reply.served


class Suppressor(NamedTuple):
    """A rule that names the cause better, so that another is not reported beside it."""

    rule: str
    when: str = ""  # the condition of `applies`, in words
    applies: Scope = lambda reply: True

    def __str__(self) -> str:
        return f"{self.rule} (if {self.when})" if self.when else self.rule


@dataclass(frozen=True, slots=True)
class Rule:
    """A statement about replies, with its level, its evidence and the check for it."""

    id: str
    level: Level
    statement: str
    evidence: str
    breaks: str  # what goes wrong in a client
    check: Check | None = None  # None when it takes several requests, and so a case, to see
    on: Scope = served
    unless: tuple[Suppressor, ...] = ()  # the rules that suppress this one, when they break too
    explains: tuple[str, ...] = ()  # the rules that this one suppresses
    dialects: frozenset[str] | None = None  # None for all
    feature: str | None = None  # what a breach counts against; None to go by the cases it is in
    shows_ignored: tuple[str, ...] = ()  # features that a breach shows to have had no effect
    title: str = ""  # what went wrong, which heads a finding
    harm: Harm = Harm.CLIENTS
    model_can_break: bool = False  # by itself, so that a warning does not prove the server's fault
    repeats: bool = False  # it compares the replies to one request that is sent several times
    by_case: bool = False  # each case that breaks it shows another fault, as its request differs

    @property
    def area(self) -> str:
        return self.id.partition(".")[0]

    def finding(self, breach: Breach | str, exchange: str | None = None) -> Finding:
        breach = Breach(breach) if isinstance(breach, str) else breach
        message, (event, path), fields, fault, level, _ = breach
        if fault is None:
            fault = BY_CASE if self.by_case else self._field_name(path)
        line = " ".join(clip(message, MAX_MESSAGE_CHARACTERS).splitlines())
        line = line.encode(errors="backslashreplace").decode()
        level = level or self.level
        return Finding(self.id, level, line, exchange, event, path, fields=fields, fault=fault)

    def _field_name(self, path: str | None) -> str:
        """Returns the last key of a path, unless it is one that says no more than the rule does."""
        key = found[1] if (found := LAST_KEY.search(path or "")) else ""
        return GENERAL if key in OUTPUT_KEYS or key.replace("_", "-") in self.id else key


RULES: dict[str, Rule] = {}


def rule(
    id: str,
    level: Level | str,
    *,
    title: str = "",
    harm: Harm = Harm.CLIENTS,
    model_can_break: bool = False,
    evidence: str = "",
    breaks: str = "",
    on: Scope = served,
    unless: Iterable[str | Suppressor] = (),
    explains: Iterable[str] = (),
    dialects: Iterable[str] | None = ("chat",),
    feature: str | None = None,
    shows_ignored: Iterable[str] = (),
) -> Callable[[Check], Check]:
    """Registers a check of every reply for which `on` holds. Its docstring is the statement.

    The check yields a message or a `Breach` for each thing wrong, and the first is reported.
    A rule that reads a reply's own JSON holds in one dialect, so the default is Chat alone.
    `Rule` explains the other keywords.
    """

    def register(check: Check) -> Check:
        new = Rule(
            id,
            _level(id, level),
            statement=" ".join((check.__doc__ or "").split()),
            evidence=evidence,
            breaks=breaks,
            title=title,
            harm=harm,
            model_can_break=model_can_break,
            check=check,
            on=on,
            unless=tuple(Suppressor(one) if isinstance(one, str) else one for one in unless),
            explains=tuple(explains),
            dialects=None if dialects is None else frozenset(dialects),
            feature=feature,
            shows_ignored=tuple(shows_ignored),
        )
        _add(new)
        return check

    return register


shared_rule = partial(rule, dialects=None)  # for a rule that holds in every dialect


def title_of(id: str) -> str:
    """Returns a broken rule's title. A user's rule may have no title, or be unknown."""
    return RULES[id].title if id in RULES and RULES[id].title else f"The rule `{id}` is broken"


def suppressors_of(id: str) -> list[Suppressor]:
    """Returns the rules that suppress this one, through its `unless` or their `explains`."""
    return [
        *RULES[id].unless,
        *(Suppressor(other.id) for other in RULES.values() if id in other.explains),
    ]


def declare(
    id: str,
    level: Level | str,
    statement: str,
    *,
    title: str = "",
    harm: Harm = Harm.CLIENTS,
    model_can_break: bool = False,
    evidence: str = "",
    breaks: str = "",
    feature: str | None = None,
    shows_ignored: Iterable[str] = (),
    by_case: bool = True,
    repeats: bool = False,
) -> Rule:
    """Registers a rule that a case reports under, because one exchange cannot show it.

    With `by_case=False`, all the cases that break it are taken to show one fault.
    """
    new = Rule(
        id,
        _level(id, level),
        statement,
        evidence,
        breaks,
        title=title,
        harm=harm,
        model_can_break=model_can_break,
        feature=feature,
        shows_ignored=tuple(shows_ignored),
        by_case=by_case,
        repeats=repeats,
    )
    return _add(new)


def load_rules(path: str) -> None:
    """Runs a user's Python file, so that the rules in it register."""
    try:
        exec(compile(read_text(path), path, "exec"), {"__name__": "user_rules", "__file__": path})
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"Cannot load the rules in {path}: {crash_site(error, path)}") from error


def crash_site(error: Exception, own_file: str | None) -> str:
    """Returns the error in words, with the last line of `own_file` that led to it."""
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
