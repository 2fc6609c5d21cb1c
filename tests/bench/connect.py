"""Connections a second between the lab's guests: ibcm's ways of connecting, and Linux's."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import lab
from places import PROGRAMS, build_c, build_product
from rows import Row, alternate

NEEDS_LAB = True
COUNT = 400
IN_FLIGHT = {1: "one at a time", 64: "64 in flight"}


def build() -> None:
    build_product()
    build_c("connect", "-lrdmacm", "-libverbs")
    build_c("mads", "-libumad", "-libverbs")


def c_program(before: str, in_flight: int) -> float:
    port = next(lab.ports)
    with lab.serving(lab.SERVER, f"{before} connect {port}"):
        client = f"{before} connect {port} {lab.SERVER_IP} {COUNT} {in_flight}"
        return lab.result(lab.CLIENT, client)["per_second"]


def on_linux() -> list[float]:
    lab.use_kernel_cm(True)
    return [c_program("", in_flight) for in_flight in IN_FLIGHT]


def on_our_library(with_broker: bool) -> list[float]:
    lab.use_kernel_cm(False)
    with ExitStack() as brokers:
        for node in (lab.CLIENT, lab.SERVER) if with_broker else ():
            brokers.enter_context(lab.serving(node, "ibcmd --device rxe0", "serving"))
        before = f"env LD_PRELOAD={PROGRAMS}/librdmacm.so"
        return [c_program(before, in_flight) for in_flight in IN_FLIGHT]


def in_rust(flags: str) -> list[float]:
    lab.use_kernel_cm(False)
    rates = []
    for in_flight in IN_FLIGHT:
        bench, address = f"ibcmctl --json bench connect {flags}", f"{lab.SERVER_IP}:{next(lab.ports)}"
        with lab.serving(lab.SERVER, f"{bench} --listen {address}"):
            client = f"{bench} {address} --count {COUNT} --in-flight {in_flight}"
            rates.append(lab.result(lab.CLIENT, client)["per_second"])
    return rates


def bare_mads(batch: int, pairs: int | str = "none") -> list[float]:
    lab.use_kernel_cm(False)
    rates = []
    for in_flight in IN_FLIGHT:
        with lab.serving(lab.SERVER, f"mads {batch} {pairs}"):
            client = f"mads {batch} {pairs} {lab.SERVER_IP} {COUNT} {in_flight}"
            rates.append(lab.result(lab.CLIENT, client)["per_second"])
    return rates


def measure(rounds: int) -> list[Row]:
    ours: dict[str, tuple[Callable[[], list[float]], list[float | None]]] = {
        "Rust, warm pool": (partial(in_rust, f"--pool {COUNT}"), [2, 1.7]),
        "Rust, no pool": (partial(in_rust, "--shared-queue"), [1.3, 1.3]),
        "Rust, no pool, a completion queue each": (partial(in_rust, ""), [None, None]),
        "C, alone": (partial(on_our_library, False), [1.2, 1.2]),
        "C, through the broker": (partial(on_our_library, True), [1, 0.85]),
        "three bare MADs": (partial(bare_mads, 1), [None, None]),
        "three bare MADs, by readv and writev": (partial(bare_mads, 64), [None, None]),
        "three bare MADs, queue pairs made ahead": (partial(bare_mads, 1, COUNT + 1), [None, None]),
        "three bare MADs, new queue pairs": (partial(bare_mads, 1, 0), [None, None]),
    }
    samples = alternate(rounds, {"Linux": on_linux} | {name: run for name, (run, _) in ours.items()})
    return [
        Row(
            f"Connect: {name}, {pace}",
            "a second",
            [rates[column] for rates in samples[name]],
            "rdma_cm",
            [rates[column] for rates in samples["Linux"]],
            goals[column],
        )
        for name, (_, goals) in ours.items()
        for column, pace in enumerate(IN_FLIGHT.values())
    ]
