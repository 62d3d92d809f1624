"""Sequential tests: they draw until they are sure, and their error rate holds whenever they stop.

Each draw multiplies the evidence for a claim by a weight. Where the claim is false, the weights
must average 1 at most. Then the evidence reaches 1 / rate with a probability of at most `rate`
(Ville's inequality), whatever else is true of the draws.
"""

from dataclasses import dataclass

FALSE_ALARM = 0.0001  # a healthy server is convicted
MISS = 0.0005  # a faulty server is cleared


@dataclass
class SequentialTest:
    rate: float  # of being sure of a claim that is false
    evidence: float = 1.0

    def weigh(self, weight: float) -> None:
        self.evidence *= weight

    def toss(self, in_favour: bool, stake: float = 0.8) -> None:
        """For a draw that a false claim favours no more often than a fair coin would."""
        self.weigh(1 + stake if in_favour else 1 - stake)

    @property
    def sure(self) -> bool:
        return self.evidence * self.rate >= 1
