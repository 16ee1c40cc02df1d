"""Times inlet beside its peers, checks each table that it writes, and fails if a target is missed."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import checkpoints
import databases
import distant_store
import documents
import flink
import formats
import freshness
import groups
import growth
import long_history
import lookups
import memory
import messages
import shapes
import transforms
import upserts
import verification
import views
from measure import HEADER, LINE
from trials import HEADLINE_HEADER, Trials

SOURCES: dict[str, Callable[[str, int, int], bool]] = {
    "postgres": partial(databases.run, "postgres"),
    "mysql": partial(databases.run, "mysql"),
    "mongodb": documents.run,
    "kafka": messages.run,
    "flink": flink.run,
    "decode": partial(messages.run, to_lake=False),
    "formats": formats.run,
    "upserts": upserts.run,
    "freshness": freshness.run,
    "tenfold": memory.tenfold,
    "tables": memory.many_tables,
    "idle": memory.idle,
    "s3": distant_store.run,
    "snapshots": long_history.run,
    "transform": transforms.run,
    "views": views.run,
    "verify": verification.run,
    "lookup": lookups.run,
    "checkpoints": checkpoints.run,
    "shapes": shapes.run,
    "growth": growth.run,
    "group": groups.run,
}
HEADLINE_SOURCES = ["postgres", "mysql", "mongodb", "kafka"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inlet", required=True, help="the binary to measure")
    parser.add_argument(
        "--source", choices=SOURCES, action="append", help="only this server or feature; may be repeated"
    )
    parser.add_argument("--all", action="store_true", help="every server and feature, which takes hours")
    parser.add_argument("--baseline", help="another binary, with which each copy and catch-up is compared")
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--changes", type=int, default=2_000_000)
    arguments = parser.parse_args()
    Trials.baseline = arguments.baseline
    print(LINE.format(*HEADER), flush=True)
    sources = list(SOURCES) if arguments.all else arguments.source or HEADLINE_SOURCES
    met = [SOURCES[source](arguments.inlet, arguments.rows, arguments.changes) for source in sources]
    if Trials.headline:
        print("", HEADLINE_HEADER, *Trials.headline, "", sep="\n")
    print(f"targets: {'met' if all(met) else 'MISSED'}")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
