"""The tokio stream and the block example on soft devices, beside TCP on loopback."""

import subprocess
from functools import partial
from pathlib import Path

from places import PROGRAMS, build_bench, build_target
from rows import Row, alternate

NEEDS_LAB = False
FRAMES = PROGRAMS / "frames"
BLOCK = PROGRAMS / "block"
MEBIBYTE = 1 << 20


def build() -> None:
    build_bench("ibcm-tests", "frames")
    build_target("block", "-p", "ibcm", "--features", "tokio", "--example", "block")


def per_second(command: list[str | Path]) -> float:
    return float(subprocess.run(command, check=True, capture_output=True, timeout=60).stdout)


def measure(rounds: int) -> list[Row]:
    def row(title: str, unit: str, scale: float, commands: list[list[str | Path]], goal: float) -> Row:
        rates = alternate(rounds, {name: partial(per_second, it) for name, it in zip(["ibcm", "tcp"], commands)})
        ours, theirs = ([rate * scale for rate in rates[name]] for name in ("ibcm", "tcp"))
        return Row(title, unit, ours, "TCP", theirs, goal)

    def frames(size: int, flush: str) -> list[list[str | Path]]:
        return [[FRAMES, transport, str(size), "64", flush] for transport in ("ibcm", "tcp")]

    small = "Stream: echo of 96-byte frames, 64 in flight"
    calls: list[list[str | Path]] = [[BLOCK, "bench"], [BLOCK, "bench", "--tcp"]]
    return [
        row(f"{small}, flushed when idle", "a second", 1, frames(96, "idle"), 0.5),
        row(f"{small}, each flushed", "a second", 1, frames(96, "each"), 0.5),
        row(f"{small}, each flushed with `set_flush_waits(false)`", "a second", 1, frames(96, "unawaited"), 0.5),
        row("Stream: echo of 1 MiB frames, 64 in flight", "GB/s", MEBIBYTE / 1e9, frames(MEBIBYTE, "each"), 0.6),
        row("Block example: 96-byte calls, 64 in flight", "a second", 1, calls, 0.6),
    ]
