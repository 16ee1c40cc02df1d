"""Runs deltalake's maintenance on a table's Delta view: maintain_views.py LOCATION [VERSION].

With a version, deltalake works on the table as it was then. Each operation prints a line with its name and `done` or
`refused`.
"""

import sys
from collections.abc import Callable
from functools import partial

from deltalake import DeltaTable
from deltalake.exceptions import DeltaError
from read_views import ENDPOINT


def operations(location: str, version: int | None) -> dict[str, Callable[[], object]]:
    def table() -> DeltaTable:
        return DeltaTable(location, version, storage_options={"allow_http": "true"} if ENDPOINT else None)

    def vacuum(is_full: bool) -> object:
        return table().vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False, full=is_full)

    return {
        "lite vacuum": partial(vacuum, False),
        "full vacuum": partial(vacuum, True),
        "optimize": lambda: table().optimize.compact(),
        "delete": lambda: table().delete(),
    }


if __name__ == "__main__":
    for name, operation in operations(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else None).items():
        try:
            operation()
            print(f"{name}: done")
        except DeltaError as error:
            print(f"{name}: refused")
            print(error, file=sys.stderr)
