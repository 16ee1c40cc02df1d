"""What ten times the message size, columns, tables or partitions costs."""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from measure import MOST_MEBIBYTES, Usage, check, measure, print_line

Rows = Iterator[tuple[str, dict[str, int | str]]]
MOST_RATIO = 15


def long_messages(kibibytes: int) -> Rows:
    return (("t", {"id": nth, "text": f"{nth:1024}" * kibibytes}) for nth in range(50))


def columns(count: int) -> Rows:
    return (("t", {f"c{column}" if column else "id": nth for column in range(count)}) for nth in range(1000))


def tables(count: int) -> Rows:
    return ((f"t{table or ''}", {"id": nth}) for nth in range(100) for table in range(count))


def partitions(count: int) -> Rows:
    return (("t", {"id": nth, "part": part}) for nth in range(100) for part in range(count))


SHAPES: list[tuple[str, Callable[[int], Rows], int, list[str]]] = [
    ("KiB a message", long_messages, 1000, ["--primary-key=id"]),
    ("columns", columns, 500, ["--primary-key=id"]),
    ("tables", tables, 500, ["--primary-key=id"]),
    ("partitions", partitions, 1000, ["--primary-key=id,part", "--set=partition=part"]),
]


def sync(inlet: str, rows: Rows, flags: list[str]) -> tuple[int, Usage]:
    with tempfile.TemporaryDirectory(prefix="inlet-bench-") as folder:
        path, lake, counts = Path(folder, "in.jsonl"), f"{folder}/lake", [0, 0]
        with path.open("w") as file:
            for table, row in rows:
                print(json.dumps({"op": "c", "after": row, "source": {"db": "d", "table": table}}), file=file)
                counts[table == "t"] += 1
        usage = measure([inlet, "sync", str(path), lake, "--once", *flags])
        check(inlet, lake, "SELECT count(*) FROM d.t", [str(counts[True])])
        return sum(counts), usage


def run(inlet: str, _rows: int, _changes: int) -> bool:
    met = True
    for name, shape, size, flags in SHAPES:
        (few, small), (many, large) = (sync(inlet, shape(count), flags) for count in (size, 10 * size))
        print_line(f"{size:,} {name}", few, small)
        print_line(f"{10 * size:,} {name}", many, large, "a tenth", small)
        met &= large.seconds < MOST_RATIO * small.seconds and large.peak_mebibytes < MOST_MEBIBYTES
    return met
