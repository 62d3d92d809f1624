"""Lays out the matrices of features and keywords, and ties each cell to its cases."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from llmconform.harness.results import CaseResult
from llmconform.harness.wording import capitalised, slug
from llmconform.reports.model.escaping import unquoted
from llmconform.reports.model.feature_names import feature_title, in_order
from llmconform.reports.model.features import Cell, Health, keyword_cells
from llmconform.reports.model.providers import ProviderReport


class Row(NamedTuple):
    title: str
    topic: str  # the value of the list's filter that keeps the cases behind its cells
    cells: list[Cell]


class Matrices:
    """The two matrices, with a column for each provider."""

    def __init__(self, providers: Sequence[ProviderReport]) -> None:
        self.providers = providers
        features = [provider.features for provider in providers]
        keywords = [keyword_cells(provider.checks) for provider in providers]
        self.features = [
            _row(capitalised(unquoted(feature_title(name))), name, features)
            for name in in_order(name for column in features for name in column)
        ]
        self.keywords = [
            _row(word, word, keywords, "keyword ")
            for word in sorted({word for column in keywords for word in column}, key=str.lower)
        ]
        self._behind = defaultdict[tuple[int, str], list[str]](list)
        for row in [*self.features, *self.keywords]:
            for provider, cell in zip(providers, row.cells, strict=True):
                for case in dict.fromkeys(result.case for result in cell.cases):
                    self._behind[provider.index, case].append(row.topic)

    @property
    def legend(self) -> list[Health]:
        """Returns each health that a cell has."""
        seen = {cell.health for row in [*self.features, *self.keywords] for cell in row.cells}
        return [health for health in Health if health in seen]

    def cells_behind(self, provider: ProviderReport, result: CaseResult) -> list[str]:
        """Returns the topics of the cells that lead to a case."""
        return self._behind[provider.index, result.case]


def _row(title: str, name: str, columns: list[dict[str, Cell]], prefix: str = "") -> Row:
    cells = [column.get(name, Cell(Health.NOT_RUN)) for column in columns]
    return Row(title, slug(prefix + name), cells)
