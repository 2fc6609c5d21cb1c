"""perftest on our libibverbs, beside `ibcmctl bench`, between two processes on soft devices."""

import json
import subprocess
from functools import partial

from places import PROGRAMS, build_product
from rows import Row, alternate

NEEDS_LAB = False
SERVER, CLIENT, PORT = "127.0.7.2", "127.0.7.3", 18599
# Size, count, depth, and how often a request is signalled.
CASES = {"64 KiB": (65536, 10_000, 128, 1), "4 KiB": (4096, 40_000, 128, 64)}
# A shared machine runs both at one of two speeds, for seconds at a time, and five samples can mislead.
ROUNDS_FACTOR = 5


def build() -> None:
    build_product()


def on(address: str, words: str) -> list[str]:
    return [str(PROGRAMS / "ibcmctl"), "--device", f"soft:{address}", *words.split()]


def client_of(server_words: str, client_words: str) -> str:
    """Tries until the server listens, and gives the client's output."""
    with subprocess.Popen(on(SERVER, server_words), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(100):
                client = subprocess.run(on(CLIENT, client_words), capture_output=True, text=True, timeout=120)
                if client.returncode == 0:
                    return client.stdout
            raise RuntimeError(client.stderr)
        finally:
            server.terminate()


def with_ibcmctl(size: int, count: int, depth: int, signal_every: int) -> float:
    flags = f"-o write -s {size} -c {count} --inline 0 --depth {depth} --signal-every {signal_every}"
    address = f"{SERVER}:{PORT}"
    output = client_of(f"bench bandwidth --listen {address}", f"--json bench bandwidth {address} {flags}")
    return float(json.loads(output)["mib_per_second"])


def with_perftest(size: int, count: int, depth: int, signal_every: int) -> float:
    flags = f"--size {size} --iters {count} --tx-depth {depth} --cq-mod {signal_every} --inline_size 0"
    line = f"run -- ib_write_bw --CPU-freq --noPeak --port {PORT} {flags}"
    cells = next(row.split() for row in client_of(line, f"{line} {SERVER}").splitlines() if row.startswith(f" {size} "))
    return float(cells[3])


def measure(rounds: int) -> list[Row]:
    rows = []
    for name, case in CASES.items():
        runs = {"perftest": partial(with_perftest, *case), "ibcmctl": partial(with_ibcmctl, *case)}
        ours, theirs = alternate(ROUNDS_FACTOR * rounds, runs).values()
        rows.append(Row(f"Soft device: ib_write_bw on our libibverbs, {name}", "MiB/s", ours, "ibcmctl bench", theirs, 0.9))
    return rows
