"""The lab's two guests, which take turns with the kernel's CM and with ibcm."""

import itertools
import json
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from places import PROGRAMS

CLIENT, SERVER = "linux1", "linux2"
SERVER_IP = "192.0.2.12"
TIMEOUT = 300

ports = itertools.count(10_000)
has_kernel_cm = True


def shell(node: str, line: str) -> list[str]:
    return ["on", node, f"export PATH={PROGRAMS}:$PATH; {line}"]


def run(node: str, line: str) -> str:
    """Gives the output of a line of bash that must succeed."""
    bounded = f"timeout {TIMEOUT} bash -c {shlex.quote(line)}"
    done = subprocess.run(shell(node, bounded), capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"on {node}, `{line}` gave {done.returncode}:\n{done.stdout}")
    return done.stdout


def result(node: str, line: str) -> Any:
    """Gives the JSON that ends a line's output."""
    return json.loads(run(node, line).splitlines()[-1])


@contextmanager
def serving(node: str, command: str, ready: str = "listening") -> Iterator[None]:
    """Runs one command in the background, from when it has printed `ready`."""
    job = subprocess.Popen(shell(node, f"echo $$; exec {command}"), stdout=subprocess.PIPE, text=True)
    assert job.stdout
    pid, said = int(job.stdout.readline()), [""]
    try:
        while ready not in said[-1]:
            said.append(job.stdout.readline())
            if not said[-1]:
                raise RuntimeError(f"on {node}, `{command}` ended:\n{''.join(said)}")
        yield
    finally:
        if job.poll() is None:
            subprocess.run(shell(node, f"kill {pid}"), capture_output=True)
        job.communicate(timeout=TIMEOUT)


def use_kernel_cm(wanted: bool) -> None:
    """Loads the kernel's CM on both guests, or unloads it and so leaves the ports to ibcm."""
    global has_kernel_cm
    if wanted == has_kernel_cm:
        return
    unload = "while [[ -d /sys/module/ib_cm ]]; do rmmod rdma_ucm rdma_cm iw_cm ib_cm || sleep 0.2; done"
    for node in (CLIENT, SERVER):
        run(node, "modprobe rdma_ucm" if wanted else unload)
    has_kernel_cm = wanted
