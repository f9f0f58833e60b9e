"""An image classifier that follows your rules, shows its reasons and says "I don't know".

Names are imported on first use, so that reading and verifying rules does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybrid.batch.run import Run as Run
    from hybrid.errors import HybridError as HybridError
    from hybrid.evaluation.audit import audit as audit
    from hybrid.evaluation.metrics import evaluate as evaluate
    from hybrid.explanation import explain as explain
    from hybrid.language import parse_rules as parse_rules
    from hybrid.language import read_rules as read_rules
    from hybrid.optim.anadromic import Anadromic as Anadromic
    from hybrid.pipeline.model import Model as Model
    from hybrid.pipeline.model import load as load
    from hybrid.pipeline.regions.proposer import RegionProposer as RegionProposer
    from hybrid.pipeline.verify import verify as verify
    from hybrid.reasoning.layer import RuleLayer as RuleLayer
    from hybrid.reasoning.program import Program as Program
    from hybrid.reporting.html_report import write_report as write_report
    from hybrid.reviewing import review as review
    from hybrid.supervision.engine import reason as reason
    from hybrid.training.fit import fit as fit
    from hybrid.verdict import Verdict as Verdict
    from hybrid.watching import watch as watch

_MODULE_BY_NAME = {
    "Anadromic": "optim.anadromic",
    "HybridError": "errors",
    "Model": "pipeline.model",
    "Program": "reasoning.program",
    "RegionProposer": "pipeline.regions.proposer",
    "RuleLayer": "reasoning.layer",
    "Run": "batch.run",
    "Verdict": "verdict",
    "audit": "evaluation.audit",
    "evaluate": "evaluation.metrics",
    "explain": "explanation",
    "fit": "training.fit",
    "load": "pipeline.model",
    "parse_rules": "language",
    "read_rules": "language",
    "reason": "supervision.engine",
    "review": "reviewing",
    "verify": "pipeline.verify",
    "watch": "watching",
    "write_report": "reporting.html_report",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'hybrid' has no attribute {name!r}")
    return getattr(import_module(f"hybrid.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
