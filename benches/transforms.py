"""What a projection with a filter costs: MySQL's copy and catch-up, each with and without them."""

import re
import subprocess
import tempfile
from pathlib import Path

import servers
from measure import Usage, check, fastest, print_line
from orders import fill, run_changes

MOST_COST = 0.15
# It keeps every column and nearly every row, so that writing less cannot pay for it.
FILTER = "price > 1 AND status <> 'void'"
TRANSFORM = rf"""
transform:
  - source-table: \.*.orders
    projection: \*, UPPER(status) AS status, price * quantity AS total
    filter: {FILTER}
"""


def report(work: str, rows: int, plain: Usage, ours: Usage) -> bool:
    print_line(work, rows, ours, "no transform", plain)
    return 1 - plain.seconds / ours.seconds < MOST_COST


def run(inlet: str, rows: int, changes: int) -> bool:
    with servers.mysql() as server, tempfile.TemporaryDirectory(prefix="inlet-bench-") as name:
        lakes = [Path(name) / "plain", Path(name) / "transformed"]
        for lake, rules in zip(lakes, ["", TRANSFORM], strict=True):
            pipeline = subprocess.check_output([inlet, "sync", server.url, lake, "--print-pipeline"], text=True)
            lake.with_suffix(".yaml").write_text(pipeline + rules)
        commands = [[inlet, "run", str(lake.with_suffix(".yaml")), "--once"] for lake in lakes]
        fill(server, rows)
        copied = report("transformed copy", rows, *fastest(commands, lakes, None))
        starts = [lake.rename(lake.with_suffix(".copied")) for lake in lakes]
        run_changes(server, rows, changes)
        caught_up = report("transformed catch-up", changes, *fastest(commands, lakes, starts))
        expected = server.execute(f"SELECT count(*), sum(price * quantity) FROM orders WHERE {FILTER}")
        check(inlet, str(lakes[1]), f"SELECT count(*), sum(total) FROM {server.table}", re.split(r"\t", expected))
        return copied and caught_up
