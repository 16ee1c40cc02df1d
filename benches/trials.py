"""One source synced into several lakes: three for the median, and one under a small memory budget."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from measure import MOST_MEBIBYTES, Peer, Usage, check, measure, median, meets, print_line

LEAST_MEBIBYTES = 128
BUDGETS = (MOST_MEBIBYTES, MOST_MEBIBYTES, MOST_MEBIBYTES, LEAST_MEBIBYTES)


@dataclass
class Target:
    rows_per_cpu_second: int = 0
    times_the_peer: float = math.inf


@dataclass
class Trials:
    inlet: str
    source: str
    folder: Path
    budgets: tuple[int, ...]

    def sync(self, work: str, rows: int, sums: tuple[str, list[str]], peer: Peer | None, target: Target) -> bool:
        """Brings each lake up to date. `sums` is a query, and the answer that each has to give."""
        theirs = measure(peer.command) if peer else None
        runs: dict[int, list[Usage]] = {}
        for nth, budget in enumerate(self.budgets):
            lake = self.folder / f"lake-{nth}"
            command = [self.inlet, "sync", self.source, str(lake), "--once", f"--memory={budget}MiB"]
            runs.setdefault(budget, []).append(measure(command))
            check(self.inlet, lake, *sums)
        return judge(work, rows, runs, peer.name if peer else "", theirs, target)


def judge(work: str, rows: int, runs: dict[int, list[Usage]], peer: str, theirs: Usage | None, target: Target) -> bool:
    """`runs` are by budget. The target for speed is for the default one."""
    usages = {budget: median(usages) for budget, usages in runs.items()}
    for budget, usage in usages.items():
        print_line(work if budget == MOST_MEBIBYTES else f"{work}, in {budget} MiB", rows, usage, peer, theirs)
    ours = usages[MOST_MEBIBYTES]
    return meets(
        {
            f"{target.rows_per_cpu_second:,} rows per CPU-second": rows / ours.cpu_seconds
            >= target.rows_per_cpu_second,
            f"{target.times_the_peer} times {peer}": not theirs
            or ours.seconds / theirs.seconds <= target.times_the_peer,
            **{f"a peak within {budget} MiB": usage.peak_mebibytes <= budget for budget, usage in usages.items()},
        }
    )


@contextmanager
def trials(inlet: str, source: str, budgets: tuple[int, ...] = BUDGETS) -> Iterator[Trials]:
    with tempfile.TemporaryDirectory(prefix="inlet-bench-") as folder:
        yield Trials(inlet, source, Path(folder), budgets)
