"""What lost MADs cost one C program, on Linux's librdmacm and on ours."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import lab
from places import PROGRAMS, build_c, build_product
from rows import Row, alternate

NEEDS_LAB = True
PACED, CROWD = 2000, 1000
# Another host's RoCE packet for QP1, and the place of its MAD's attribute.
MAD, ATTRIBUTE = "iif != lo udp dport 4791 @th,104,24 1", "@th,352,16"
REQ, MRA, REP, RTU = 0x10, 0x11, 0x13, 0x14
# Each message, and who would receive it.
LOST = {"REQ": (REQ, lab.SERVER), "REP": (REP, lab.CLIENT), "RTU": (RTU, lab.SERVER)}
BOTH = [lab.CLIENT, lab.SERVER]

Rules = dict[str, list[str]]


def build() -> None:
    build_product()
    build_c("loss", "-lrdmacm", "-libverbs")


def under(rules: Rules, program: str, mode: str, count: int) -> tuple[list[float], int]:
    """Gives the client's milliseconds, and how many MADs the nodes' rules have counted."""
    table = "add table ip loss; add counter ip loss seen"
    chain = "add chain ip loss in { type filter hook input priority 0; }"
    where = f"{next(lab.ports)} {lab.SERVER_IP}"

    def begin(node: str) -> str:
        added = "; ".join(f"add rule ip loss in {MAD} {rule}" for rule in rules[node])
        return lab.run(node, f"nft '{table}; {chain}; {added}'")

    def end(node: str) -> str:
        return lab.run(node, "nft list counter ip loss seen && nft delete table ip loss")

    with ThreadPoolExecutor() as pool:
        list(pool.map(begin, rules))
        with lab.serving(lab.SERVER, f"{program} serve {where}"):
            milliseconds = lab.result(lab.CLIENT, f"{program} {mode} {where} {count}")
            listed = "".join(pool.map(end, rules))
    return milliseconds, sum(int(packets) for packets in re.findall(r"packets (\d+)", listed))


def losing(program: str, names: list[str]) -> dict[str, float]:
    """The first of each kind is lost. So each connect gets one step further than the one before."""
    rules: Rules = {}
    for attribute, node in (LOST[name] for name in names):
        rule = f"{ATTRIBUTE} {attribute} numgen inc mod 1000000 < 1 counter name seen drop"
        rules.setdefault(node, []).append(rule)
    milliseconds, lost = under(rules, program, "first", len(names))
    if lost != len(names):
        raise RuntimeError(f"{lost} MADs were lost, and not {len(names)}")
    return dict(zip(names, milliseconds))


def lossy(program: str) -> float:
    rule = "numgen random mod 100 < 5 counter name seen drop"
    milliseconds, lost = under(dict.fromkeys(BOTH, [rule]), program, "paced", PACED)
    if lost < 0.04 * 3 * PACED:
        raise RuntimeError(f"only {lost} MADs were lost")
    return milliseconds[0]


def percent_extra(program: str) -> float:
    """Of the handshakes' MADs, those beyond three each: resends, and the answers that they draw."""
    rule = f"{ATTRIBUTE} {{ {REQ}, {MRA}, {REP}, {RTU} }} counter name seen"
    _, seen = under(dict.fromkeys(BOTH, [rule]), program, "crowd", CROWD)
    if seen < 3 * CROWD:
        raise RuntimeError(f"only {seen} MADs were counted")
    return 100 * (seen - 3 * CROWD) / seen


def one_round(on_linux: bool) -> dict[str, float]:
    lab.use_kernel_cm(on_linux)
    program = "loss" if on_linux else f"env LD_PRELOAD={PROGRAMS}/librdmacm.so loss"
    # Linux's waits run side by side. Ours need new processes, which have not measured their peer.
    runs = [list(LOST)] if on_linux else [[name] for name in LOST]
    figures = {name: took for names in runs for name, took in losing(program, names).items()}
    figures["p99"] = lossy(program)
    return figures if on_linux else figures | {"extra": percent_extra(program)}


def measure(rounds: int) -> list[Row]:
    samples = alternate(rounds, {"Linux": partial(one_round, True), "ibcm": partial(one_round, False)})

    def column(who: str, key: str) -> list[float]:
        return [figures[key] for figures in samples[who]]

    def against_linux(name: str, key: str, goal: float) -> Row:
        return Row(name, "ms", column("ibcm", key), "rdma_cm", column("Linux", key), goal, False)

    crowd = f"Resends and their answers, no loss, {CROWD:,} in flight"
    return [
        *(against_linux(f"First connect, one {name} lost", name, 1 / 100) for name in LOST),
        against_linux("Connect at 5% loss, 99th percentile", "p99", 1 / 30),
        Row(crowd, "% of MADs", column("ibcm", "extra"), goal=5, more_is_better=False),
    ]
