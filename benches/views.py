"""What the views cost: of MySQL's catch-up, and for one small change to a small and to a large table."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import servers
from measure import MOST_MEBIBYTES, check, fastest, following, print_line
from orders import fill, run_changes, sums

VIEWS = "--views=iceberg,delta"
VIEW_FOLDERS = ("metadata", "_delta_log", "deltaVectors")
LEAST_SHARE_OF_RATE = 0.5
BUCKETS = (50, 2000)
ROWS_PER_BUCKET = 1000
CHECKPOINTS = 100
UPDATES_PER_CHECKPOINT = 3
# Of a cost that grows by less than this for a table that is forty times as large, most is for the change.
MOST_GROWTH = 4


def catch_up(inlet: str, rows: int, changes: int, folder: Path) -> bool:
    with servers.mysql() as server:
        flags = {"plain": [], "views": [VIEWS], "hudi": ["--views=hudi"]}
        lakes = [folder / name for name in flags]
        commands = [[inlet, "sync", server.url, str(lake), "--once", *flags[lake.name]] for lake in lakes]
        fill(server, rows)
        for command in commands:
            subprocess.run(command, check=True, capture_output=True)
        starts = [lake.rename(lake.with_suffix(".copied")) for lake in lakes]
        run_changes(server, rows, changes)
        plain, ours, hudi = fastest(commands, lakes, starts)
        print_line("catch-up with views", changes, ours, "merge on read", plain)
        print_line("catch-up with a Hudi view", changes, hudi, "merge on read", plain)
        for lake in lakes[1:]:
            check(inlet, lake, *sums(server))
        return plain.seconds / ours.seconds >= LEAST_SHARE_OF_RATE and ours.peak_mebibytes < MOST_MEBIBYTES


def publish(inlet: str, buckets: int, folder: Path) -> float:
    """Prints what each checkpoint writes for the views and for Paimon itself, and returns the bytes of the former."""
    source, lake, rows = folder / "t.jsonl", folder / f"buckets-{buckets}", buckets * ROWS_PER_BUCKET
    source.write_text("".join(json.dumps({"id": i, "n": 0}) + "\n" for i in range(rows)))
    command = [inlet, "sync", str(source), str(lake), VIEWS, "--primary-key=id", f"--set=bucket={buckets}"]
    subprocess.run([*command, "--once"], check=True, capture_output=True)
    table = lake / "default.db" / "t"
    before, hint = set(table.rglob("*")), table / "metadata" / "version-hint.text"
    with following([*command, "--checkpoint-interval=10ms"]) as pipeline:
        for checkpoint in range(CHECKPOINTS):
            version = hint.read_text()
            keys = [(checkpoint * UPDATES_PER_CHECKPOINT + k) * 104729 % rows for k in range(UPDATES_PER_CHECKPOINT)]
            with source.open("a") as file:
                file.write("".join(json.dumps({"id": key, "n": 1}) + "\n" for key in keys))
            while hint.read_text() == version:
                if pipeline.poll() is not None:
                    raise RuntimeError("the pipeline has stopped")
                time.sleep(0.005)
    check(inlet, str(lake), 'SELECT sum(n) FROM "default".t', [str(CHECKPOINTS * UPDATES_PER_CHECKPOINT)])
    written = [path for path in table.rglob("*") if path.is_file() and path not in before]
    of_views = [path for path in written if path.parent.name in VIEW_FOLDERS]
    ours, everything = (sum(path.stat().st_size for path in paths) / CHECKPOINTS for paths in (of_views, written))
    files = len(of_views) / CHECKPOINTS
    print(
        f"a checkpoint of {UPDATES_PER_CHECKPOINT} updates in {buckets:,} buckets: {files:.1f} files"
        f" and {ours / 1024:.0f} KiB for the views, {(everything - ours) / 1024:.0f} KiB for Paimon",
        flush=True,
    )
    return ours


def run(inlet: str, rows: int, changes: int) -> bool:
    with tempfile.TemporaryDirectory(prefix="inlet-bench-") as name:
        keeps_up = catch_up(inlet, rows, changes, Path(name))
        small, large = (publish(inlet, buckets, Path(name)) for buckets in BUCKETS)
        return keeps_up and large / small < MOST_GROWTH
