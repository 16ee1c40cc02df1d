"""The table writer and reader without a source, beside Java Paimon's library: five versions of each random key."""

import shutil
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from measure import MOST_MEBIBYTES, Usage, check, measure, meets, print_line
from servers import TOOLS
from trials import BUDGETS, Target, judge

ROWS_PER_SOURCE_ROW = 12.5
VERSIONS_PER_KEY = 5
TIMES_THE_WRITER, TIMES_THE_READER, LEAST_PACE_AT_THE_END = 5, 2, 0.7
SUMS = "SELECT count(*), sum(id), sum(customer_id), count(note) FROM bench.orders"
TABLES = {
    "upserts, write-only": ["bucket=16", "write-only=true"],
    "upserts": ["bucket=16"],
    "upserts, deletion vectors": ["bucket=16", "deletion-vectors.enabled=true"],
    "appends": ["bucket=-1"],
}


def expected_sums(rows: int, has_key: bool) -> list[str]:
    # Imported here, since a child's peak memory starts at its parent's.
    import numpy

    numbers = numpy.arange(rows, dtype=numpy.uint64)
    bits = numbers * numpy.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * numpy.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * numpy.uint64(0x94D049BB133111EB)
    ids = (bits ^ bits >> 31) % (rows // VERSIONS_PER_KEY)
    if has_key:
        ids, last = numpy.unique(ids[::-1], return_index=True)
        numbers = numbers[::-1][last]
    return [str(it) for it in (len(ids), ids.sum(), (numbers * 7919 % 1_000_003).sum(), (numbers % 4 > 0).sum())]


def java(*arguments: str) -> Usage:
    options = ["-Xmx4g", "-XX:+UseParallelGC", "-Dslf4j.internal.verbosity=ERROR", "-cp", f"{TOOLS}/paimon/*"]
    usage = measure(["java", *options, Path(__file__).parent / "Upserts.java", *arguments], keeps_output=True)
    *lines, cpu = usage.output.splitlines()
    return replace(usage, cpu_seconds=float(cpu), serial_share=None, output="\n".join(lines))


def compare(inlet: str, work: str, rows: int, options: list[str], lake: str) -> bool:
    with ProcessPoolExecutor(1) as apart:
        sums = apart.submit(expected_sums, rows, "bucket=-1" not in options).result()
    arguments = ["write", lake, str(rows), "file.compression=snappy", *options]

    def verified(write: Usage, read: Usage) -> tuple[Usage, Usage]:
        check(inlet, lake, SUMS, sums)
        if read.output.strip() != sums[0]:
            raise RuntimeError(f"the read found {read.output.strip()} rows of {sums[0]}")
        shutil.rmtree(lake)
        return write, read

    def ours(*arguments: str) -> Usage:
        return measure([inlet, "bench", *arguments], keeps_output=True)

    their_write, their_read = verified(java(*arguments), java("read", lake))
    writes: dict[int, list[Usage]] = {}
    reads: dict[int, list[Usage]] = {}
    for budget in BUDGETS:
        write, read = verified(ours(*arguments, f"--memory={budget}MiB"), ours("read", lake))
        writes.setdefault(budget, []).append(write)
        reads.setdefault(budget, []).append(read)

    def beside_java(work: str, rows: int, runs: dict[int, list[Usage]], theirs: Usage, times: int) -> bool:
        met = judge(work, rows, runs, "Java Paimon", theirs, Target(int(times * rows / theirs.cpu_seconds)))
        print_line(f"{work}, Java", rows, theirs)
        return met

    met = [
        beside_java(work, rows, writes, their_write, TIMES_THE_WRITER),
        beside_java(f"{work}, read", int(sums[0]), reads, their_read, TIMES_THE_READER),
    ]
    tenths = [[float(line) for line in write.output.split()] for write in writes[MOST_MEBIBYTES]]
    pace = statistics.median(seconds[0] / seconds[-1] for seconds in tenths)
    print(f"{work}: the last tenth is {pace:.0%} as fast as the first", flush=True)
    return meets({f"a last tenth of {LEAST_PACE_AT_THE_END:.0%}": pace >= LEAST_PACE_AT_THE_END}) and all(met)


def run(inlet: str, source_rows: int, _changes: int) -> bool:
    rows = int(source_rows * ROWS_PER_SOURCE_ROW)
    with tempfile.TemporaryDirectory(prefix="inlet-bench-") as folder:
        met = [compare(inlet, work, rows, options, f"{folder}/lake") for work, options in TABLES.items()]
    return all(met)
