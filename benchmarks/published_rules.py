"""Rule sets that others published, imported from `../shared/data`."""

import csv
from pathlib import Path
from tempfile import TemporaryDirectory

from hybrid.language.importing import import_rules

DATA_DIRECTORY = Path(__file__).parent.parent.parent / "shared" / "data"


def import_road_r_rules(data_directory: Path = DATA_DIRECTORY) -> str:
    """Returns the rule file of ROAD-R: 243 requirements over 41 labels of driving scenes."""
    return import_rules(data_directory / "road-r" / "requirements.cnf")


def import_awa_rules(
    data_directory: Path = DATA_DIRECTORY, *, matrix: str = "binary", soft: float | None = None
) -> str:
    """Returns the rule file of Animals with Attributes, 50 × 85. `matrix` is `binary` or `continuous`."""

    def read_rows(name: str) -> list[list[str]]:
        return [line.split() for line in (data_directory / "awa" / f"{name}.txt").read_text().splitlines()]

    with TemporaryDirectory() as directory:
        table_path = Path(directory, "animals.csv")
        with table_path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["class", *(name for _, name in read_rows("predicates"))])
            for (_, name), cells in zip(
                read_rows("classes"), read_rows(f"predicate-matrix-{matrix}"), strict=True
            ):
                writer.writerow([name, *cells])
        return import_rules(table_path, soft=soft)
