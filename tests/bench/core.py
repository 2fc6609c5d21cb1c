"""The state machine alone: cycles a second, instructions a cycle, and bytes a connection."""

import json
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from places import PROGRAMS, build_bench
from rows import Row

NEEDS_LAB = False
PROGRAM = PROGRAMS / "cycles"
FEW, MANY = 1_000, 1_000_000
TIMED_CYCLES, COUNTED_CYCLES = 2_000_000, 50_000


def build() -> None:
    build_bench("ibcm-cm-core", "cycles")


def run(connections: int, cycles: int, *before: str) -> dict[str, float]:
    command = [*before, str(PROGRAM), str(connections), str(cycles)]
    figures: dict[str, float] = json.loads(subprocess.check_output(command))
    return figures


def instructions(connections: int) -> float:
    with TemporaryDirectory() as folder:
        profile = Path(folder) / "profile"
        flags = ["--quiet", "--tool=callgrind", "--toggle-collect=*measured_cycles*"]
        run(connections, COUNTED_CYCLES, "valgrind", *flags, f"--callgrind-out-file={profile}")
        total = int(re.findall(r"^summary: (\d+)", profile.read_text(), re.MULTILINE)[0])
    if total == 0:
        raise RuntimeError("callgrind did not find the cycles")
    return total / COUNTED_CYCLES


def measure(rounds: int) -> list[Row]:
    """Instructions and bytes repeat, so they take one round whatever is asked."""
    rates = [run(FEW, TIMED_CYCLES)["per_second"] for _ in range(rounds)]
    crowded = run(MANY, TIMED_CYCLES)
    many, few = instructions(MANY), instructions(FEW)
    return [
        Row(f"cm-core: cycles, {FEW:,} open", "a second", rates, goal=1_000_000),
        Row(f"cm-core: cycles, {MANY:,} open", "a second", [crowded["per_second"]]),
        Row(f"cm-core: a cycle, {MANY:,} open", "instructions", [many], f"{FEW:,} open", [few], 1.2, False),
        Row("cm-core: an established connection", "bytes", [crowded["bytes"]], goal=512, more_is_better=False),
    ]
