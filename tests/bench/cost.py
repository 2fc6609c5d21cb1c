"""Instructions and allocations that one connect and disconnect cost the client, by callgrind."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from places import PROGRAMS, build_bench
from rows import Row

NEEDS_LAB = False
PROGRAM = PROGRAMS / "cost"
FEW, MANY = 50, 350
# More than either fails the run. The instructions vary by a few percent with which thread reads a MAD.
MAX_INSTRUCTIONS, MAX_ALLOCATIONS = 26_500, 10
GOAL_INSTRUCTIONS = 15_000
WAYS = {"connect": "Stack::connect", "prepare": "Route::prepare"}

# Making and freeing queues and memory, and the device itself, with all that they call.
QUEUES = r"ibcm::connection::(messages::Messages|queues::Queues<[^']*>)"
UNCOUNTED = re.compile(
    rf"(^|')((<|core::ptr::drop_in_place<)?ibcm_(datapath|softroce)::|{QUEUES}::new|core::ptr::drop_in_place<{QUEUES}>)"
)
ALLOCATOR = re.compile(r"(malloc|calloc|realloc|posix_memalign)'")


def build() -> None:
    build_bench("ibcm-tests", "cost")


def read_profile(text: str) -> tuple[Counter[str], Counter[str]]:
    """Gives the instructions and the allocations of each chain of callers that counts."""
    instructions: Counter[str] = Counter()
    allocations: Counter[str] = Counter()
    chain, callee, lines = "", "", iter(text.splitlines())
    for line in lines:
        if line.startswith("fn="):
            chain = "" if UNCOUNTED.search(line[3:]) else line[3:]
        elif line.startswith("cfn="):
            callee = line[4:]
        elif line.startswith("calls="):
            # The next line has the call's whole cost, which its own chains have too.
            next(lines)
            if chain and ALLOCATOR.match(callee) and not ALLOCATOR.match(chain):
                allocations[chain] += int(line[6:].split()[0])
        elif chain and line[:1].isdigit():
            instructions[chain] += int(line.split()[1])
    return instructions, allocations


def profile(way: str, address: str, count: int) -> tuple[Counter[str], Counter[str]]:
    with TemporaryDirectory() as folder:
        file = Path(folder) / "profile"
        flags = ["--separate-callers=200", "--compress-strings=no", "--compress-pos=no"]
        valgrind = ["valgrind", "--quiet", "--tool=callgrind", *flags, f"--callgrind-out-file={file}"]
        subprocess.run([*valgrind, PROGRAM, way, address, str(count)], check=True, timeout=300)
        return read_profile(file.read_text())


def per_cycle(way: str) -> list[dict[str, float]]:
    """The difference between two runs, which leaves out opening the stack."""
    with subprocess.Popen([PROGRAM, "serve"], stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            address = server.stdout.readline().strip()
            few, many = (profile(way, address, count) for count in (FEW, MANY))
        finally:
            server.kill()
    return [
        {chain: (more[chain] - less[chain]) / (MANY - FEW) for chain in more | less}
        for less, more in zip(few, many)
    ]


def measure(_rounds: int) -> list[Row]:
    """Counts repeat closely, so they take one round whatever is asked."""
    rows = []
    for way, call in WAYS.items():
        # On a busy machine a resend adds to the counts, so only three runs over a limit fail.
        for _ in range(3):
            instructions, allocations = (sum(counts.values()) for counts in per_cycle(way))
            if instructions <= MAX_INSTRUCTIONS and allocations <= MAX_ALLOCATIONS:
                break
        if instructions < 1_000 or allocations < 1:
            raise RuntimeError("callgrind did not see the connects")
        if instructions > MAX_INSTRUCTIONS or allocations > MAX_ALLOCATIONS:
            limits = f"{MAX_INSTRUCTIONS:,} and {MAX_ALLOCATIONS}"
            sys.exit(f"{call}: {instructions:,.0f} instructions and {allocations:.1f} allocations, against {limits}")
        name = f"Connect and disconnect by {call}"
        rows.append(Row(name, "instructions", [instructions], goal=GOAL_INSTRUCTIONS, more_is_better=False))
        rows.append(Row(name, "allocations", [allocations], goal=MAX_ALLOCATIONS, more_is_better=False))
    return rows
