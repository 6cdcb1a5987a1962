"""Takes a sample of the conformance corpus for a pack: each writer's smallest arrays, and the real data sets."""

import csv
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

TABLE = "expected.tsv"
"""The array, the verdict and the SHA-256 of the values, for each array of the sample."""

BYTES_EACH_WRITER = 1 << 20
REAL_DATA = "real"
"""This folder holds ERA5 and a microscopy volume, and is taken whole."""


def read_table(corpus: Path) -> list[dict[str, str]]:
    with (corpus / TABLE).open(newline="") as table:
        return list(csv.DictReader(table, delimiter="\t"))


def write(whole: Path, sample: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        with tarfile.open(whole) as archive:
            archive.extractall(temporary, filter="data")
        corpus = Path(temporary, "corpus")
        rows = _choose(corpus)
        with (corpus / TABLE).open("w", newline="") as table:
            writer = csv.DictWriter(table, rows[0].keys(), delimiter="\t")
            writer.writeheader()
            writer.writerows(rows)
        with tarfile.open(sample, "w:gz", compresslevel=6) as archive:
            for name in [TABLE, "licenses", *(row["array"] for row in rows)]:
                archive.add(corpus / name, name)


def _choose(corpus: Path) -> list[dict[str, str]]:
    def stored_bytes(row: dict[str, str]) -> int:
        return sum(path.stat().st_size for path in (corpus / row["array"]).rglob("*") if path.is_file())

    taken: Counter[str] = Counter()
    chosen = []
    for row in sorted((row for row in read_table(corpus) if row["verdict"] == "equal"), key=stored_bytes):
        writer = row["array"].partition("/")[0]
        taken[writer] += stored_bytes(row)
        if writer == REAL_DATA or taken[writer] <= BYTES_EACH_WRITER:
            chosen.append(row)
    return chosen
