#!/usr/bin/env python3
"""Times `ibcmctl decode` against tshark, and measures its peak memory and that of `replay`.

Usage: decode.py PATH-OF-IBCMCTL. Needs tshark and GNU time. Exits 1 if a target is missed.
"""

import itertools
import pathlib
import statistics
import struct
import subprocess
import sys
import tempfile
import zlib

MIB = 1 << 20
RECORDING = (pathlib.Path(__file__).parent / "../../tests/traces/rping-ipv4.pcap").read_bytes()
MAD = 62  # After Ethernet, IPv4, UDP, BTH and DETH.


def frames():
    at = 24
    while at < len(RECORDING):
        (length,) = struct.unpack_from("<I", RECORDING, at + 8)
        yield bytearray(RECORDING[at + 16 : at + 16 + length])
        at += 16 + length


def is_mad(frame):
    return frame[42:43] == b"\x64" and frame[47:50] == b"\0\0\1"


def capture(pattern, size):
    """Repeats the frames up to `size` bytes, 20 us apart, with new IDs each time round."""
    yield RECORDING[:24]
    micros = 0
    for turn in itertools.count():
        for frame in pattern:
            if is_mad(frame):
                frame = frame.copy()
                is_request = frame[MAD + 17] == 0x10
                for at in (12, 24) if is_request else (12, 24, 28):
                    (number,) = struct.unpack_from(">I", frame, MAD + at)
                    struct.pack_into(">I", frame, MAD + at, number ^ turn << 8)
            micros += 20
            yield struct.pack("<4I", *divmod(micros, 10**6), len(frame), len(frame)) + frame
            size -= 16 + len(frame)
        if size <= 0:
            return


def gzipped(pieces):
    packer = zlib.compressobj(1, wbits=31)
    yield from map(packer.compress, pieces)
    yield packer.flush()


def measure(command):
    """Gives the seconds of processor time, those on the clock, and the peak in MiB."""
    with tempfile.NamedTemporaryFile("r") as report:
        timed = ["time", "-o", report.name, "-f", "%U %S %e %M", *command]
        subprocess.run(timed, stdout=subprocess.DEVNULL, check=True)
        user, system, clock, peak = map(float, report.read().split())
    return max(user + system, 0.01), clock, peak / 1024


def main(ibcmctl):
    traffic = list(frames())
    mads = [frame for frame in traffic if is_mad(frame)]
    met = True
    for name, pattern in ("with data", traffic), ("of MADs alone", mads):
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(capture(pattern, 100 * MIB))
            file.flush()
            commands = [ibcmctl, "decode", file.name], ["tshark", "-n", "-r", file.name]
            rounds = [[measure(command) for command in commands] for _ in range(5)]
        ours, theirs = map(statistics.median_low, zip(*rounds))
        ratio = theirs[0] / ours[0]
        met &= ratio >= 10
        print(f"100 MiB {name}: {ours[0]:.2f} s, tshark {theirs[0]:.2f} s, {ratio:.1f} times", end="")
        print(f" (on the clock {ours[1]:.2f} s and {theirs[1]:.2f} s)", flush=True)
    for name, pattern, size in (
        ("1 GiB of MADs", mads, 1024 * MIB),
        ("a million unanswered REQs", mads[:1], 10**6 * (16 + len(mads[0]))),
    ):
        with tempfile.NamedTemporaryFile() as plain, tempfile.NamedTemporaryFile() as packed:
            plain.writelines(capture(pattern, size))
            plain.seek(0)
            packed.writelines(gzipped(iter(lambda: plain.read(MIB), b"")))
            packed.flush()
            for form, words in (
                ("decode", ["decode", plain.name]),
                ("decode, gzipped", ["decode", packed.name]),
                ("decode of both", ["decode", plain.name, packed.name]),
                ("replay", ["replay", plain.name]),
                ("replay, gzipped", ["replay", packed.name]),
            ):
                peak = measure([ibcmctl, *words])[2]
                met &= peak < 100
                print(f"{name}, {form}: {peak:.0f} MiB", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
