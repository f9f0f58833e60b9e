"""Result types of an explanation. Their field names are the record format of `docs/explaining.md`.

An effect is a change of log-odds, in nats. It is infinite if it makes the subject certain or impossible.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from hybrid.arrays import Floats
from hybrid.io.images import FULL_IMAGE_BOX, Box
from hybrid.language.formulas import Value
from hybrid.verdict import Citation, Status, Verdict


@dataclass(frozen=True)
class TraitContribution:
    """A predicted or given trait, with its most probable `value` and that value's probability, `seen`."""

    trait: str
    value: Value
    seen: float
    given: bool
    effect: float
    """The subject's log-odds minus its log-odds with uniform evidence for this trait."""


@dataclass(frozen=True)
class EvidenceSteps:
    """The subject's probability after adding priors, class head (`look`), trait heads and facts in turn."""

    prior: float
    look: float
    traits: float
    given: float


@dataclass(frozen=True)
class StatementInfluence:
    """A rule or prior that changed the subject's log-odds."""

    kind: Literal["rule", "prior"]
    statement: Citation
    without: float | None
    """The subject's probability with the statement removed. None if the subject is certain."""


@dataclass(frozen=True)
class RunnerUp:
    """The runner-up class. `prior`, `look` and `traits` sum to the subject's log-odds against it."""

    name: str
    probability: float
    prior: float
    look: float
    traits: float
    telling: TraitContribution | None
    """The trait that favours the subject most over the runner-up, with its effect on their log-odds."""


@dataclass(frozen=True)
class Exclusion:
    """An excluded class, with a minimal set of facts and hard rules that is unsatisfiable for it."""

    name: str
    facts: tuple[str, ...]
    rules: tuple[Citation, ...]


@dataclass(frozen=True)
class NearestClass:
    """A fitted class with a high class-head likelihood, before rules, priors and facts apply."""

    name: str
    share: float
    """This class's fraction of the total likelihood of the classes with training images."""
    novelty: float


@dataclass(frozen=True)
class Counterfactual:
    """The verdict under additional `facts`, which replace given facts for the same variables."""

    facts: Mapping[str, str]
    status: Status
    answer: str | None
    probability: float | None

    @classmethod
    def from_verdict(cls, facts: Mapping[str, str], verdict: Verdict) -> Self:
        """Return the counterfactual in which `facts` produce `verdict`."""
        return cls(facts, verdict.status, verdict.answer, verdict.probability)


@dataclass(frozen=True)
class Question:
    """The trait or context whose value is expected to improve the answer most."""

    name: str
    outcomes: tuple[Counterfactual, ...]
    """One counterfactual per value of the variable."""
    settles: bool
    """Whether any outcome has a more specific answer than the current verdict."""


@dataclass(frozen=True)
class Explanation:
    """A verdict with its attributions, counterfactuals and activation maps."""

    verdict: Verdict
    subject: str | None = None
    """The class or taxon group that effects refer to: the answer, or else the best candidate class."""
    steps: EvidenceSteps | None = None
    seen: tuple[TraitContribution, ...] = ()
    influences: tuple[StatementInfluence, ...] = ()
    rival: RunnerUp | None = None
    excluded: tuple[Exclusion, ...] = ()
    nearest: tuple[NearestClass, ...] = ()
    change: Counterfactual | None = None
    """The smallest change of evidence that changes the answer; None if no one or two facts do."""
    question: Question | None = None
    heat: Mapping[str, Floats] = field(default_factory=dict, repr=False)
    """(H, W) activation maps of the subject and each trait with a head; a map's mean is its log-odds."""
    close_up: Box = FULL_IMAGE_BOX
    """The image region that the activation maps cover."""

    def record(self) -> dict[str, Any]:
        """Return the verdict's record, with the other fields under the key `explanation`."""
        details = asdict(
            replace(self, heat={name: cells.round(3).tolist() for name, cells in self.heat.items()})
        )
        del details["verdict"]
        return self.verdict.record() | {"explanation": details}
