"""Where the comparisons keep their programs and results, and how they build them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
# Copies, so that a build in the meantime changes nothing.
PROGRAMS = TARGET / "compare/programs"
RESULTS = TARGET / "compare/results"


def install(built: Path) -> None:
    (PROGRAMS / built.name).unlink(missing_ok=True)
    shutil.copy(built, PROGRAMS)


def build_product() -> None:
    packages = ["-p", "ibcm-tools", "-p", "ibcm-capi"]
    subprocess.run(["cargo", "build", "--release", *packages], cwd=ROOT, check=True)
    for name in ["ibcmctl", "ibcmd", "librdmacm.so"]:
        install(TARGET / "release" / name)


def build_bench(package: str, name: str) -> None:
    build_target(name, "-p", package, "--bench", name)


def build_target(name: str, *selection: str) -> None:
    command = ["cargo", "build", "--release", "--locked", *selection]
    command += ["--message-format", "json-render-diagnostics"]
    lines = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    built = [json.loads(line) for line in lines]
    program = next(it["executable"] for it in built if it.get("target", {}).get("name") == name)
    (PROGRAMS / name).unlink(missing_ok=True)
    shutil.copy(program, PROGRAMS / name)


def build_c(name: str, *flags: str) -> None:
    warnings = ["-Wall", "-Wextra", "-Werror"]
    command = ["cc", "-O2", *warnings, "-o", PROGRAMS / name, HERE / f"{name}.c", *flags]
    subprocess.run(command, check=True)
