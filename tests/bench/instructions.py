"""Instructions per posted and polled send, on a device that does nothing, by callgrind."""

import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from places import HERE, PROGRAMS, ROOT, TARGET, build_c, install
from rows import Row

NEEDS_LAB = False
REQUESTS = 16_000
SLACK = 20
# More than these fail the run, by the size of the batch.
MAX_FIXED, MAX_OWNED = {1: 102, 16: 49}, {1: 150, 16: 100}
BATCHES = {1: "a doorbell each", 16: "16 a doorbell"}
# Apart from the programs, of which only these may find it.
PROVIDER = PROGRAMS / "idle"


def build() -> None:
    PROVIDER.mkdir(exist_ok=True)
    shared = ["-std=gnu2x", "-O2", "-Wall", "-Werror", "-shared", "-fPIC"]
    source = HERE / "instructions-provider.c"
    subprocess.run(["cc", *shared, "-o", PROVIDER / "libibverbs.so.1", source], check=True)
    build_c("instructions", "-libverbs")
    (PROGRAMS / "instructions").rename(PROGRAMS / "instructions-c")
    flags = ["--release", "--bin", "instructions", "--target-dir", str(TARGET / "opt-in")]
    subprocess.run([ROOT / "tests/lab/opt-in", "build", *flags], check=True)
    install(TARGET / "opt-in/release/instructions")


def total(program: str, batch: int, requests: int) -> int:
    name, *words = program.split()
    command = [str(PROGRAMS / name), *words, str(batch), str(requests // batch)]
    with TemporaryDirectory() as folder:
        profile = Path(folder) / "profile"
        done = subprocess.run(
            ["valgrind", "--quiet", "--tool=callgrind", f"--callgrind-out-file={profile}", *command],
            env=os.environ | {"LD_LIBRARY_PATH": str(PROVIDER)},
            capture_output=True,
            text=True,
        )
        if done.returncode != 0 or done.stdout != f"{requests}\n":
            raise RuntimeError(f"`{program}` did not complete {requests}:\n{done.stdout}{done.stderr}")
        return int(re.findall(r"^summary: (\d+)", profile.read_text(), re.MULTILINE)[0])


def each(program: str, batch: int) -> float:
    """The difference between two lengths of run leaves out the start and the end."""
    return round((total(program, batch, 2 * REQUESTS) - total(program, batch, REQUESTS)) / REQUESTS, 1)


def measure(rounds: int) -> list[Row]:
    """The counts repeat, so it takes one round whatever is asked."""
    rows = []
    for batch, pace in BATCHES.items():
        plain, crate = each("instructions-c", batch), each("instructions ibverbs", batch)
        fixed, owned = each("instructions fixed", batch), each("instructions owned", batch)
        for way, count, limit in [("FixedQueuePair", fixed, MAX_FIXED), ("QueuePair", owned, MAX_OWNED)]:
            if count > limit[batch]:
                sys.exit(f"{way}, {pace}: {count} instructions, against {limit[batch]}")
        near_c = max(1.1, (plain + SLACK) / plain)
        for way, ours, against, theirs, goal in [
            ("FixedQueuePair", fixed, "a C loop", plain, near_c),
            ("FixedQueuePair", fixed, "the ibverbs crate", crate, (crate + SLACK) / crate),
            ("QueuePair", owned, "a C loop", plain, MAX_OWNED[batch] / plain),
        ]:
            name = f"Post and poll: {way}, {pace}"
            rows.append(Row(name, "instructions", [ours], against, [theirs], goal, more_is_better=False))
    return rows
