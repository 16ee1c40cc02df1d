"""Times one command of inlet's beside a peer, and prints the line for it."""

import os
import subprocess
import time
from dataclasses import dataclass

from servers import Command

MOST_MEBIBYTES = 512
HEADER = ("work", "rows", "seconds", "rows/s", "CPU-s", "rows/CPU-s", "peak MiB", "own client", "seconds", "ratio")
LINE = "{:<26} {:>10} {:>8} {:>10} {:>6} {:>11} {:>9}  {:<15} {:>7} {:>6}"


@dataclass
class Usage:
    seconds: float
    cpu_seconds: float
    peak_mebibytes: float


@dataclass
class Peer:
    name: str
    command: Command


def measure(command: Command) -> Usage:
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env={**os.environ, "INLET_LOG": "warn"})
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"{command[0]} failed")
    return Usage(time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def compare(work: str, rows: int, peer: Peer, command: Command, least: int = 0) -> bool:
    """Returns whether it does `least` rows in a CPU-second, and stays within its memory."""
    theirs, ours = measure(peer.command), measure(command)
    per_cpu_second = rows / ours.cpu_seconds
    rates = f"{ours.seconds:.1f}", f"{rows / ours.seconds:,.0f}", f"{ours.cpu_seconds:.1f}", f"{per_cpu_second:,.0f}"
    against = peer.name, f"{theirs.seconds:.1f}", f"{ours.seconds / theirs.seconds:.2f}"
    print(LINE.format(work, f"{rows:,}", *rates, f"{ours.peak_mebibytes:.0f}", *against), flush=True)
    return per_cpu_second >= least and ours.peak_mebibytes < MOST_MEBIBYTES


def check(inlet: str, lake: str, query: str, expected: list[str]) -> None:
    found = subprocess.check_output([inlet, "sql", lake, query, "--format=csv"], text=True).splitlines()[1]
    if found.split(",") != expected:
        raise RuntimeError(f"the lake has {found}, and the source {expected}")
