"""Connections a second between the lab's guests: ibcm's ways of connecting, and Linux's."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import lab
from places import PROGRAMS, build_c, build_product
from rows import Row, alternate

NEEDS_LAB = True
COUNT = 400
IN_FLIGHT = {1: "one at a time", 64: "64 in flight"}
GROUP = 4242
AS_USER = f"setpriv --reuid {GROUP} --regid {GROUP} --clear-groups"

# A program's figures, for each number in flight.
Figures = list[dict[str, float]]


def build() -> None:
    build_product()
    build_c("connect", "-lrdmacm", "-libverbs")
    build_c("mads", "-libumad", "-libverbs")


def run(server: str, client: str) -> dict[str, float]:
    with lab.serving(lab.SERVER, server):
        figures = lab.result(lab.CLIENT, client)
    return {name: figures[name] for name in ("per_second", "disconnects", "switches") if name in figures}


def c_program(before: str) -> Figures:
    programs = ((f"{before} connect {next(lab.ports)}", in_flight) for in_flight in IN_FLIGHT)
    return [run(line, f"{line} {lab.SERVER_IP} {COUNT} {in_flight}") for line, in_flight in programs]


def on_linux() -> Figures:
    lab.use_kernel_cm(True)
    return c_program("")


def on_our_library(with_broker: bool, user: str = "") -> Figures:
    lab.use_kernel_cm(False)
    with ExitStack() as brokers:
        for node in (lab.CLIENT, lab.SERVER) if with_broker else ():
            brokers.enter_context(lab.serving(node, f"ibcmd --device rxe0 --group {GROUP}", "serving"))
        return c_program(f"{user} env LD_PRELOAD={PROGRAMS}/librdmacm.so")


def in_rust(flags: str) -> Figures:
    lab.use_kernel_cm(False)
    bench = f"ibcmctl --json bench connect {flags}"
    addresses = ((f"{lab.SERVER_IP}:{next(lab.ports)}", in_flight) for in_flight in IN_FLIGHT)
    return [
        run(f"{bench} --listen {address}", f"{bench} {address} --count {COUNT} --in-flight {in_flight}")
        for address, in_flight in addresses
    ]


def bare_mads(pairs: int | str, way: str = "direct") -> Figures:
    lab.use_kernel_cm(False)
    line = f"mads {way} {pairs}"
    return [run(line, f"{line} {lab.SERVER_IP} {COUNT} {in_flight}") for in_flight in IN_FLIGHT]


def measure(rounds: int) -> list[Row]:
    """The variable ONLY can name some rows, by any part of their names and with commas between."""
    ours: dict[str, tuple[Callable[[], Figures], float | None]] = {
        "Rust, warm pool": (partial(in_rust, f"--pool {COUNT}"), 1.6),
        "Rust, no pool": (partial(in_rust, "--shared-queue"), 1.1),
        "C, alone": (partial(on_our_library, False), 1.1),
        "C, through the broker as root": (partial(on_our_library, True), 0.75),
        "C, through the broker as a user": (partial(on_our_library, True, AS_USER), 0.75),
        "bare MADs, queue pairs made ahead": (partial(bare_mads, COUNT + 1), None),
        "bare MADs, new queue pairs": (partial(bare_mads, 0), None),
        "bare MADs, new queue pairs, relayed": (partial(bare_mads, 0, "relayed"), None),
    }
    wanted = os.environ.get("ONLY", "").split(",")
    runs = {name: run for name, (run, _) in ours.items() if any(part in name for part in wanted)}
    for node in (lab.CLIENT, lab.SERVER):
        lab.run(node, "chmod 666 /dev/infiniband/uverbs0")
    samples = alternate(rounds, {"Linux": on_linux} | runs)

    def rows(title: str, name: str, figure: str, unit: str, goal: float | None) -> list[Row]:
        def of(name: str, column: int) -> list[float]:
            return [figures[column][figure] for figures in samples[name]]

        is_rate = figure != "switches"
        return [
            Row(f"{title}: {name}, {pace}", unit, of(name, column), "rdma_cm", of("Linux", column), goal, is_rate)
            for column, pace in enumerate(IN_FLIGHT.values())
            if name in samples
        ]

    connects = [rows("Connect", name, "per_second", "a second", goal) for name, (_, goal) in ours.items()]
    return [
        *(row for pair in connects for row in pair),
        *rows("Disconnect", "C, alone", "disconnects", "a second", 1),
        *rows("Disconnect", "bare MADs, new queue pairs", "disconnects", "a second", None),
        *rows("Context switches", "C, alone", "switches", "each", 1),
        *rows("Context switches", "bare MADs, new queue pairs", "switches", "each", None),
    ]
