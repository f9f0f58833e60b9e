"""The region proposers that `--regions NAME` and `regions=` can select."""

from hybrid.errors import UsageError
from hybrid.io.discovery import PathLike
from hybrid.pipeline.regions.detections import DetectionProposer
from hybrid.pipeline.regions.fixed_camera import FixedCameraProposer
from hybrid.pipeline.regions.proposer import RegionProposer, WholeImageProposer

PROPOSERS: list[type[RegionProposer]] = [
    WholeImageProposer,
    FixedCameraProposer,
    DetectionProposer,
    # Add a new proposer here. It is constructed without arguments.
]

type RegionChoice = str | RegionProposer | None
"""The `name` of a registered proposer, or any proposer instance. None selects the default."""


def select_proposer(
    fitted_name: str | None,
    regions: RegionChoice = None,
    fixed_camera: bool = False,
    detections: PathLike | None = None,
    min_confidence: float | None = None,
) -> RegionProposer:
    """Converts the region options of a command or function to a proposer.

    Args:
        fitted_name: The name of the proposer that the model was fitted with; None while fitting.
        regions: A name or an instance. By default `fitted_name`, or whole images if that lacks its file.
        fixed_camera: Short for `regions="fixed-camera"`.
        detections: A MegaDetector file, which implies `regions="detections"`.
        min_confidence: The lowest confidence of a box in `detections` that is used.

    Raises:
        UsageError: If the name is unknown, or the options contradict each other or the model.
    """
    if min_confidence is not None and detections is None:
        raise UsageError("--min-confidence filters a detector's boxes, so it needs --detections")
    requests: dict[str, str] = {}  # the option that requests each proposer name
    if regions is not None:
        name = regions if isinstance(regions, str) else regions.name
        requests[name] = f"--regions {name}"
    if detections is not None:
        requests[DetectionProposer.name] = "--detections"
    if fixed_camera:
        requests[FixedCameraProposer.name] = "--fixed-camera"
    if fitted_name == FixedCameraProposer.name:  # its heads accept only blended features
        requests.setdefault(fitted_name, "a model fitted with --fixed-camera")
    if len(requests) > 1:
        first, second, *_ = requests.values()
        raise UsageError(f"{first} cannot be used with {second}")

    if detections is not None:
        return DetectionProposer(detections, min_confidence)
    if FixedCameraProposer.name in requests:
        return FixedCameraProposer(blend=fitted_name in (None, FixedCameraProposer.name))
    if regions is not None and not isinstance(regions, str):
        return regions
    if regions == DetectionProposer.name:
        raise UsageError("--regions detections needs --detections FILE.json")
    if regions is None and fitted_name in (None, DetectionProposer.name):
        return WholeImageProposer()
    classes = {proposer_class.name: proposer_class for proposer_class in PROPOSERS}
    if (selected_name := fitted_name if regions is None else regions) not in classes:
        origin = ", which the model was fitted with" * (regions is None)
        raise UsageError(
            f"unknown region proposer {selected_name!r}{origin}; --regions takes {', '.join(classes)}"
        )
    return classes[selected_name]()


def format_region_options(name: str) -> list[str]:
    """Returns the command-line arguments that select the proposer `name` in `fit`."""
    shorthands = {
        WholeImageProposer.name: [],
        FixedCameraProposer.name: ["--fixed-camera"],
        DetectionProposer.name: ["--detections", "FIRST_DETECTIONS"],
    }
    return shorthands.get(name, ["--regions", name])
