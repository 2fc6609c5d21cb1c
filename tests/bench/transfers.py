"""Message rate, bandwidth and latency between the lab's guests: `ibcmctl bench`, and perftest."""

import json
import shlex
from dataclasses import dataclass

import lab
from places import build_product
from rows import Row, alternate

NEEDS_LAB = True
# rxe's GID for IPv4, 16 reads at once and an ACK timeout of 0.5 s are what ibcm picks.
PERFTEST = "--ib-dev rxe0 --gid-index $gid --qp-timeout 17 --CPU-freq"
FIND_GID = "gid=$(cd /sys/class/infiniband/rxe0/ports/1/gids; grep -l :ffff:c000: ? 2>/dev/null)"
LATENCY, RATE, BANDWIDTH = "Latency", "Message rate", "Bandwidth"
UNITS = {LATENCY: "µs", RATE: "a second", BANDWIDTH: "MiB/s"}


@dataclass(frozen=True)
class Case:
    measure: str
    operation: str
    size: int
    count: int
    depth: int = 1
    receives: int = 2
    signal_every: int = 1
    inline: int = 0

    def __str__(self) -> str:
        operation = "UD send" if self.operation == "ud" else self.operation
        power = (self.size.bit_length() - 1) // 10
        return f"{self.measure}: {operation}, {self.size >> 10 * power} {['B', 'KiB', 'MiB'][power]}"

    def ours(self, address: str) -> str:
        flags = f"{address} -o {self.operation} -s {self.size} -c {self.count} --inline {self.inline}"
        if self.measure == LATENCY:
            return f"ibcmctl --json bench latency {flags}"
        return f"ibcmctl --json bench bandwidth {flags} --depth {self.depth} --signal-every {self.signal_every}"

    def our_figure(self, line: str) -> float:
        row = json.loads(line)
        if self.measure == LATENCY:
            return float(row["latency_us"]["typical"])
        used = (row["depth"], row["receive_depth"] or self.receives, row["signal_every"])
        if used != (self.depth, self.receives, self.signal_every):
            raise RuntimeError(f"{self} did not run with perftest's settings: {row}")
        return float(row["messages_per_second" if self.measure == RATE else "mib_per_second"])

    def theirs(self, port: int) -> str:
        verb = "send" if self.operation == "ud" else self.operation
        flags = f"{PERFTEST} --port {port} --size {self.size} --iters {self.count}"
        flags += " --outs 16" if verb == "read" else f" --inline_size {self.inline}"
        flags += f" --rx-depth {self.receives}" if verb == "send" else ""
        flags += " --connection UD" if self.operation == "ud" else ""
        if self.measure == LATENCY:
            return f"ib_{verb}_lat {flags}"
        return f"ib_{verb}_bw {flags} --tx-depth {self.depth} --cq-mod {self.signal_every} --noPeak"

    def their_figure(self, line: str) -> float:
        cells = [float(cell) for cell in line.split()]
        # t_typical or MsgRate, and BW average.
        return {LATENCY: cells[4], RATE: cells[4] * 1e6, BANDWIDTH: cells[3]}[self.measure]


CASES = [
    Case(LATENCY, "send", 64, 200, inline=64),
    Case(LATENCY, "write", 64, 200, inline=64),
    Case(LATENCY, "read", 4096, 100),
    Case(LATENCY, "ud", 64, 200),
    Case(RATE, "send", 64, 1024, depth=128, receives=512, signal_every=64),
    Case(RATE, "write", 64, 1024, depth=128, signal_every=64, inline=64),
    Case(BANDWIDTH, "send", 4096, 512, depth=32, receives=512, signal_every=16),
    Case(BANDWIDTH, "read", 65536, 32, depth=4),
    Case(BANDWIDTH, "write", 1 << 20, 5, depth=2),
]


def build() -> None:
    build_product()


def with_ibcm() -> list[float]:
    address = f"{lab.SERVER_IP}:{next(lab.ports)}"
    with lab.serving(lab.SERVER, f"ibcmctl bench latency --listen {address}"):
        output = lab.run(lab.CLIENT, " && ".join(case.ours(address) for case in CASES))
    return [case.our_figure(line) for case, line in zip(CASES, output.splitlines(), strict=True)]


def with_perftest() -> list[float]:
    """Its server serves one run. Each starts when the last has ended, and the client tries until then."""
    commands = [case.theirs(next(lab.ports)) for case in CASES]
    quiet = (f"timeout {lab.TIMEOUT} {line} >/dev/null" for line in commands)
    servers = "; ".join([FIND_GID, "echo listening", *quiet])
    patient = """patient() {
        until said=$("$@" 2>&1); do [[ $said == *"Couldn't connect"* ]] || { echo "$said"; exit 1; }; done
        grep -A1 '#bytes' <<<"$said" | tail -1
    }"""
    clients = "; ".join([FIND_GID, patient, *(f"patient {line} {lab.SERVER_IP}" for line in commands)])
    with lab.serving(lab.SERVER, f"bash -c {shlex.quote(servers)}"):
        output = lab.run(lab.CLIENT, clients)
    return [case.their_figure(line) for case, line in zip(CASES, output.splitlines(), strict=True)]


def spread(first: list[float], second: list[float]) -> float:
    """How far apart perftest's two runs of one round were, at most, as a factor."""
    return max(max(pair) / min(pair) for pair in zip(first, second, strict=True))


def measure(rounds: int) -> list[Row]:
    lab.use_kernel_cm(False)
    samples = alternate(rounds, {"perftest": with_perftest, "ibcm": with_ibcm, "perftest again": with_perftest})
    rows = []
    for column, case in enumerate(CASES):
        first, ours, second = ([figures[column] for figures in runs] for runs in samples.values())
        more_is_better = case.measure != LATENCY
        goal = spread(first, second) ** (-1 if more_is_better else 1)
        rows.append(Row(str(case), UNITS[case.measure], ours, "perftest", first + second, goal, more_is_better))
    return rows
