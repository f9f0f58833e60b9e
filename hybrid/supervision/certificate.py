"""The result of risk control: what the held-out images show about the error rate, and its scope."""

from typing import Self

import msgspec

WHOLE_IMAGE = "whole-image"
"""The name of the default region proposer."""

_REGION_DESCRIPTIONS = {
    WHOLE_IMAGE: "whole images",
    "fixed-camera": "crops of what changed",
    "detections": "crops of a detector's boxes",
}
_SCOPE_DESCRIPTIONS = {
    "fixed-camera": "frames of the same fixed cameras",
    "detections": "boxes of the same detector and --min-confidence, in images from the same source",
}


def describe_regions(name: str) -> str:
    """Returns a noun phrase for the regions of the proposer `name`."""
    return _REGION_DESCRIPTIONS.get(name, f"crops from --regions {name}")


class ClassErrorCount(msgspec.Struct, frozen=True):
    """The answers for the held-out images of one class."""

    images: int
    answers: int
    wrong: int


class RiskCertificate(msgspec.Struct, frozen=True, kw_only=True):
    """The held-out error rate under one rule file. The field names are stored in `model.json`."""

    risk: float
    certified: bool
    certified_risk: float | None
    """If `risk` is not certified, the lowest risk that is."""
    more_photos: int | None
    """If it is not, the approximate number of additional images that would certify it."""
    why_not: str | None
    photos: int
    """The number of held-out images."""
    groups: int
    """The number of sample groups among them."""
    named_right: float
    """The fraction of held-out images that got their class as the answer."""
    error_rate: float
    """The fraction of wrong answers among answers."""
    left_out_named: float | None
    """The fraction of the images of left-out classes that got a class name."""
    left_out_placed: float | None
    """The fraction of those with a taxon group that got a true one."""
    by_class: dict[str, ClassErrorCount] = {}
    regions: str = WHOLE_IMAGE
    """The name of the region proposer that was calibrated."""

    def withdraw_certification(self, cause: str) -> Self:
        """Returns the same measurements with no certificate. `cause` completes "not certified, because"."""
        return msgspec.structs.replace(
            self, certified=False, certified_risk=None, more_photos=None, why_not=cause
        )

    def restrict_to_run(self, regions: str, has_facts: bool) -> Self:
        """Withdraws the certificate from a run whose inputs are not processed as in calibration.

        Args:
            regions: The name of the run's region proposer.
            has_facts: The run has `--given` facts or contexts.
        """
        if regions != self.regions:
            return self.withdraw_certification(
                f"this run classifies {describe_regions(regions)}, "
                f"and the model was calibrated on {describe_regions(self.regions)}"
            )
        if has_facts:
            return self.withdraw_certification(
                "this run has given facts, and the model was calibrated without any"
            )
        return self

    def __str__(self) -> str:
        noun = "images" if self.regions == WHOLE_IMAGE else "regions"
        heading = f"Risk {self.risk * 100:g}%:"
        measured = (
            f"Of {self.photos:,} held-out {noun} in {self.groups:,} groups, {self.named_right:.1%} were "
            f"named right, and {self.error_rate:.1%} of the answers were wrong."
        )
        if self.certified:
            return f"{heading} certified, with 95% confidence. {measured} {self._describe_scope()}"
        sentences = [f"{heading} estimated, not certified, because {self.why_not}.", measured]
        if self.certified_risk is not None:
            sentences += [f"A risk of {self.certified_risk:.0%} is certified.", self._describe_scope()]
        if self.more_photos is not None:
            group_count = -(-self.more_photos * self.groups // self.photos)
            in_groups = f" in {group_count:,} more groups" * (self.groups < self.photos / 2)
            sentences.append(
                f"Certifying {self.risk * 100:g}% needs about {self.more_photos:,} more {noun}{in_groups}."
            )
        return " ".join(sentences)

    def _describe_scope(self) -> str:
        inputs = _SCOPE_DESCRIPTIONS.get(
            self.regions, f"{describe_regions(self.regions)} from the same source"
        )
        weighting = ", with each group weighted equally" * (self.groups < self.photos)
        return (
            f"The certificate covers {inputs}, in the fitted mix of classes{weighting}, "
            "under these rules and with no given facts."
        )
