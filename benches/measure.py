"""Times one command of inlet's beside a peer, and prints the line for it."""

import os
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path

import servers
from servers import Command

MOST_MEBIBYTES = 512
ROUNDS = 5
HEADER = ("work", "rows", "seconds", "CPU-s", "rows/CPU-s", "peak MiB", "MiB out", "serial", "peer", "seconds", "ratio")
LINE = "{:<38} {:>10} {:>8} {:>6} {:>11} {:>9} {:>8} {:>7}  {:<15} {:>7} {:>6}"
QUIET = {"INLET_LOG": "warn"}
# The servers count as idle once they use less than this share of a core. A measurement waits that long for it.
IDLE_SHARE, MOST_SECONDS_UNTIL_IDLE = 0.1, 20


@dataclass
class Usage:
    seconds: float
    cpu_seconds: float
    peak_mebibytes: float
    written_mebibytes: float = 0
    serial_share: float | None = None
    """The busiest thread's share of the CPU time, which more cores cannot shorten."""
    output: str = ""
    server_cpu_seconds: float = 0
    """What the servers have used meanwhile, if `measure_with_servers` was used."""


@dataclass
class Peer:
    name: str
    command: Command


def cpu_seconds(task: Path) -> float:
    """Of a process's or a thread's folder in /proc."""
    user, system = (task / "stat").read_text().rsplit(")", 1)[1].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def server_cpu_seconds() -> float:
    """Of the running servers and their children, including the children that have ended."""
    ticks = 0
    for task in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            fields = (task / "stat").read_text().rsplit(")", 1)[1].split()
            if servers.processes & {int(task.name), int(fields[1])}:
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def reading(process: int, file: str, name: str) -> int:
    """The number after `name:` in a file of /proc."""
    return int(Path(f"/proc/{process}/{file}").read_text().split(f"\n{name}:")[1].split()[0])


def measure(command: Command, keeps_output: bool = False) -> Usage:
    ended, busiest = threading.Event(), [0.0]

    def watch_threads() -> None:
        while not ended.wait(0.1):
            with suppress(OSError):
                busiest[0] = max(busiest + [cpu_seconds(it) for it in Path(f"/proc/{process.pid}/task").iterdir()])

    with tempfile.TemporaryFile("w+") as output:
        start = time.monotonic()
        process = subprocess.Popen(
            command, stdout=output if keeps_output else subprocess.DEVNULL, env=os.environ | QUIET
        )
        threading.Thread(target=watch_threads, daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds, cpu = time.monotonic() - start, usage.ru_utime + usage.ru_stime
        ended.set()
        if status != 0:
            raise RuntimeError(f"{command[0]} failed")
        output.seek(0)
        return Usage(seconds, cpu, usage.ru_maxrss / 1024, usage.ru_oublock / 2048, busiest[0] / cpu, output.read())


def measure_with_servers(command: Command) -> Usage:
    """First lets the servers finish what earlier work has left them, such as flushing pages."""
    pause, deadline = 0.3, time.monotonic() + MOST_SECONDS_UNTIL_IDLE
    before, is_idle = server_cpu_seconds(), False
    while not is_idle and time.monotonic() < deadline:
        time.sleep(pause)
        earlier, before = before, server_cpu_seconds()
        is_idle = before - earlier < IDLE_SHARE * pause
    usage = measure(command)
    # A session's process that ends during the reading could be counted twice, or not at all.
    time.sleep(pause)
    usage.server_cpu_seconds = server_cpu_seconds() - before
    return usage


@contextmanager
def following(command: Command, environment: Mapping[str, str] = {}) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a pipeline for the time being, which must then stop well."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env={**os.environ, **QUIET, **environment}) as pipeline:
        try:
            yield pipeline
        finally:
            pipeline.terminate()
    if pipeline.returncode != 0:
        raise RuntimeError(f"the pipeline has ended with {pipeline.returncode}")


def median(runs: list[Usage]) -> Usage:
    """But with the highest peak."""
    return Usage(
        statistics.median(it.seconds for it in runs),
        statistics.median(it.cpu_seconds for it in runs),
        max(it.peak_mebibytes for it in runs),
        statistics.median(it.written_mebibytes for it in runs),
        statistics.median(it.serial_share or 0 for it in runs),
        server_cpu_seconds=statistics.median(it.server_cpu_seconds for it in runs),
    )


def fastest(commands: list[list[str]], lakes: list[Path], starts: list[Path] | None) -> list[Usage]:
    """The commands take turns, so that a slow stretch of the machine meets both."""
    usages: list[list[Usage]] = [[] for _ in commands]
    for _ in range(ROUNDS):
        for nth, (command, lake) in enumerate(zip(commands, lakes, strict=True)):
            shutil.rmtree(lake, ignore_errors=True)
            if starts:
                shutil.copytree(starts[nth], lake)
            usages[nth].append(measure(command))
    return [min(runs, key=lambda usage: usage.seconds) for runs in usages]


def print_line(work: str, rows: int, ours: Usage, peer: str = "", theirs: Usage | None = None) -> None:
    times = f"{ours.seconds:.1f}", f"{ours.cpu_seconds:.1f}", f"{rows / ours.cpu_seconds:,.0f}"
    serial = "" if ours.serial_share is None else f"{ours.serial_share:.0%}"
    sizes = f"{ours.peak_mebibytes:.0f}", f"{ours.written_mebibytes:.0f}"
    against = (f"{theirs.seconds:.1f}", f"{ours.seconds / theirs.seconds:.2f}") if theirs else ("", "")
    print(LINE.format(work, f"{rows:,}", *times, *sizes, serial, peer, *against).rstrip(), flush=True)


def meets(targets: Mapping[str, bool]) -> bool:
    """Takes whether each target holds, and names those that do not."""
    for target in (target for target, holds in targets.items() if not holds):
        print(f"  missed: {target}", flush=True)
    return all(targets.values())


def answer(inlet: str, lake: str | Path, query: str, environment: Mapping[str, str] = {}) -> list[str]:
    """The first row."""
    command = [inlet, "sql", str(lake), query, "--format=csv"]
    return subprocess.check_output(command, text=True, env={**os.environ, **environment}).splitlines()[1].split(",")


def number_or_text(value: str) -> Decimal | str:
    """Programs spell the same number in different ways."""
    try:
        return Decimal(value)
    except InvalidOperation:
        return value


def check(inlet: str, lake: str | Path, query: str, expected: list[str], environment: Mapping[str, str] = {}) -> None:
    found = answer(inlet, lake, query, environment)
    if list(map(number_or_text, found)) != list(map(number_or_text, expected)):
        raise RuntimeError(f"the lake has {found}, and the source {expected}")
