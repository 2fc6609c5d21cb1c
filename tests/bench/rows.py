"""One comparison's samples, and what they come to."""

import json
import sys
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Callable, TypeVar

from places import RESULTS

Sample = TypeVar("Sample")


@dataclass
class Row:
    measure: str
    unit: str
    ours: list[float]
    # With no peer, the goal is in the unit, and not a ratio.
    against: str = ""
    theirs: list[float] = field(default_factory=list)
    # For ours over theirs. None if the figure is only for the record.
    goal: float | None = None
    more_is_better: bool = True

    @property
    def figure(self) -> float:
        return median(self.ours) / (median(self.theirs) if self.theirs else 1)

    @property
    def is_met(self) -> bool | None:
        if self.goal is None:
            return None
        return self.figure >= self.goal if self.more_is_better else self.figure <= self.goal


def alternate(rounds: int, runs: dict[str, Callable[[], Sample]]) -> dict[str, list[Sample]]:
    """Runs each once a round, so that a drift in the machine's speed strikes all alike."""
    samples: dict[str, list[Sample]] = {name: [] for name in runs}
    for number in range(1, rounds + 1):
        for name, run in runs.items():
            samples[name].append(run())
            print(f"round {number}, {name}: {samples[name][-1]}", file=sys.stderr)
    return samples


def save(part: str, rows: list[Row]) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{part}.json").write_text(json.dumps([asdict(row) for row in rows], indent=1))


def load(parts: list[str]) -> list[Row]:
    files = [RESULTS / f"{part}.json" for part in parts]
    if missing := [file.stem for file in files if not file.exists()]:
        sys.exit(f"compare: these parts have not been run: {', '.join(missing)}")
    return [Row(**row) for file in files for row in json.loads(file.read_text())]
