"""The soft device on loopback, beside plain UDP."""

import json
import subprocess
from functools import partial

from places import PROGRAMS, build_bench
from rows import Row, alternate

NEEDS_LAB = False
PROGRAM = PROGRAMS / "speed"
MESSAGE = 1 << 20
RUNS = ["soft-writes", "udp-offload", "udp-sendto", "soft-polling", "udp-polling", "soft-blocking", "udp-blocking"]


def build() -> None:
    build_bench("ibcm-softroce", "speed")


def microseconds(name: str) -> float:
    """The mean time of one message or round trip."""
    output = subprocess.run([PROGRAM, name], check=True, stdout=subprocess.PIPE, timeout=60).stdout
    return float(json.loads(output)["mean_us"])


def measure(rounds: int) -> list[Row]:
    times = alternate(rounds, {name: partial(microseconds, name) for name in RUNS})

    def writes(against: str, name: str, goal: float) -> Row:
        ours, theirs = ([MESSAGE / 1000 / time for time in times[run]] for run in ("soft-writes", name))
        return Row("Soft device: 1 MiB writes on one core", "GB/s", ours, against, theirs, goal)

    def round_trip(waiting: str, cores: str, goal: float) -> Row:
        title = f"Soft device: 64-byte round trip, {waiting} on {cores}"
        ours, theirs = times[f"soft-{waiting}"], times[f"udp-{waiting}"]
        return Row(title, "µs", ours, "UDP", theirs, goal, more_is_better=False)

    return [
        writes("UDP with GSO and GRO", "udp-offload", 0.45),
        writes("a sendto loop", "udp-sendto", 3),
        round_trip("polling", "two cores", 1.5),
        round_trip("blocking", "one core", 2.5),
    ]
