"""One source synced into several lakes: three for the median, and one under a small memory budget."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import floor
from measure import MOST_MEBIBYTES, Peer, Usage, check, measure, measure_with_servers, median, meets, print_line

LEAST_MEBIBYTES = 128
BUDGETS = (MOST_MEBIBYTES, MOST_MEBIBYTES, MOST_MEBIBYTES, LEAST_MEBIBYTES)
MOST_CPU_OF_BASELINE = 1.05
TURNS = 8
HEADLINE_HEADER = (
    "| Work | Rows | CPU-s | Floor | Ratio | Seconds | Client | Its seconds | Ratio "
    "| Source's CPU-s | For the client | Ratio |\n|---|--:|--:|--:|--:|--:|---|--:|--:|--:|--:|--:|"
)


@dataclass
class Target:
    rows_per_cpu_second: int = 0
    times_the_peer: float = math.inf
    """In elapsed time."""
    times_the_floor: float = math.inf
    """In CPU time."""
    times_the_peer_at_the_source: float = math.inf
    """In the server's own CPU time."""


@dataclass
class Trials:
    inlet: str
    source: str
    folder: Path
    budgets: tuple[int, ...]
    baseline: ClassVar[str | None] = None
    """Another build of inlet. If there is one, it takes the place of the peer and the targets."""
    headline: ClassVar[list[str]] = []
    """The lines of the table that ends the run: one for each work that a server's own client has done too."""

    def sync(self, work: str, rows: int, sums: tuple[str, list[str]], peer: Peer | None, target: Target) -> bool:
        """Brings each lake up to date. `sums` is a query, and the answer that each has to give."""
        if self.baseline:
            return self.sync_beside(self.baseline, work, rows, sums)
        theirs = measure_with_servers(peer.command) if peer else None
        runs: dict[int, list[Usage]] = {}
        for nth, budget in enumerate(self.budgets):
            lake = self.folder / f"lake-{nth}"
            command = [self.inlet, "sync", self.source, str(lake), "--once", f"--memory={budget}MiB"]
            runs.setdefault(budget, []).append(measure_with_servers(command))
            check(self.inlet, lake, *sums)
        met = judge(work, rows, runs, peer.name if peer else "", theirs, target)
        if peer and theirs:
            met &= self.add_to_headline(work, rows, median(runs[MOST_MEBIBYTES]), peer.name, theirs, target)
        return met

    def add_to_headline(self, work: str, rows: int, ours: Usage, client: str, theirs: Usage, target: Target) -> bool:
        least = floor.cpu_seconds(rows)
        times_the_floor = ours.cpu_seconds / least
        # The kernel counts CPU time in hundredths of a second.
        at_the_source = ours.server_cpu_seconds / max(theirs.server_cpu_seconds, 0.01)
        cells = [work, f"{rows:,}", f"{ours.cpu_seconds:.2f}", f"{least:.2f}", f"{times_the_floor:.1f}"]
        cells += [f"{ours.seconds:.1f}", client, f"{theirs.seconds:.1f}", f"{ours.seconds / theirs.seconds:.2f}"]
        cells += [f"{ours.server_cpu_seconds:.1f}", f"{theirs.server_cpu_seconds:.1f}", f"{at_the_source:.2f}"]
        self.headline.append(f"| {' | '.join(cells)} |")
        most_at_the_source = target.times_the_peer_at_the_source
        return meets(
            {
                f"{target.times_the_floor} times the floor": times_the_floor <= target.times_the_floor,
                f"{most_at_the_source} times what {client} costs the source": at_the_source <= most_at_the_source,
            }
        )

    def sync_beside(self, baseline: str, work: str, rows: int, sums: tuple[str, list[str]]) -> bool:
        """The builds take turns, so that a slow stretch of the machine meets both. Each goes first equally often."""
        ours: list[Usage] = []
        theirs: list[Usage] = []
        builds = [("baseline", baseline, theirs), ("lake", self.inlet, ours)]
        for nth in range(TURNS):
            builds.reverse()
            for name, inlet, runs in builds:
                lake = self.folder / f"{name}-{nth}"
                runs.append(measure([inlet, "sync", self.source, str(lake), "--once"]))
                check(inlet, lake, *sums)
        print_line(f"{work}, baseline", rows, median(theirs))
        print_line(work, rows, median(ours), "baseline", median(theirs))
        ratio = median(ours).cpu_seconds / median(theirs).cpu_seconds
        print(f"  {ratio:.3f} times the baseline's CPU", flush=True)
        return meets({f"{MOST_CPU_OF_BASELINE} times the baseline's CPU": ratio <= MOST_CPU_OF_BASELINE})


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
