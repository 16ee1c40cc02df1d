"""Reads the views with Trino or Presto, which share an HTTP protocol: read_with_trino.py READER WAREHOUSE.

The server's address is `ENGINE_URL` in the environment. Its catalogs are those of `tests/servers/trino` or `presto`.
"""

import base64
import json
import os
import re
import sys
import time
from datetime import date, datetime, timedelta
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from answers import Equality, Rows, answer_with_rows
from read_views import literal, quoted

# The catalog of each reader, and the suffix of the databases in it.
CATALOGS = {
    "TrinoIceberg": ("iceberg", ""),
    "TrinoDelta": ("delta", "_delta"),
    "TrinoHudi": ("hudi", "_hudi"),
    "PrestoIceberg": ("iceberg", ""),
}
SESSION = {"User": "tester", "Time-Zone": "UTC", "Client-Capabilities": "PARAMETRIC_DATETIME"}
HEADERS = {f"X-{engine}-{name}": value for engine in ("Trino", "Presto") for name, value in SESSION.items()}
EPOCH = datetime(1970, 1, 1)


def execute(sql: str, retries: int = 60) -> tuple[list[Any], list[list[Any]]]:
    """Returns the result's columns and rows."""
    opener = build_opener(ProxyHandler({}))
    columns: list[Any] = []
    rows: list[list[Any]] = []
    request = Request(os.environ["ENGINE_URL"] + "/v1/statement", sql.encode(), HEADERS)
    while True:
        with opener.open(request) as response:
            page = json.load(response)
        # A server that has just started announces its catalogs some seconds later.
        if retries and page.get("error", {}).get("errorName") == "NO_NODES_AVAILABLE":
            time.sleep(1)
            return execute(sql, retries - 1)
        if "error" in page:
            raise RuntimeError(f"{sql}: {json.dumps(page['error'])[:3000]}")
        columns = page.get("columns", columns)
        rows.extend(page.get("data", []))
        if "nextUri" not in page:
            return columns, rows
        request = Request(page["nextUri"], headers=HEADERS)


def inner_types(signature: Any) -> list[Any]:
    return [argument["value"].get("typeSignature", argument["value"]) for argument in signature["arguments"]]


def decode(value: Any, signature: Any) -> Any:
    kind = signature["rawType"]
    if value is None:
        return None
    if kind in ("array", "map", "row") and isinstance(value, str):
        # Presto sends nested values as JSON inside a string.
        value = json.loads(value)
    if kind == "array":
        return [decode(item, inner_types(signature)[0]) for item in value]
    if kind == "map":
        return [[key, decode(item, inner_types(signature)[1])] for key, item in value.items()]
    if kind == "row":
        return [decode(item, inner) for item, inner in zip(value, inner_types(signature), strict=True)]
    if kind == "varbinary":
        return base64.b64decode(value)
    if kind == "date":
        return (date.fromisoformat(value) - EPOCH.date()).days
    if kind.startswith("timestamp"):
        return (datetime.fromisoformat(value.removesuffix(" UTC")) - EPOCH) // timedelta(microseconds=1)
    return value


def read(_warehouse: str, database: str, table: str, equality: Equality | None) -> Rows:
    """Also reads a tag, which is written `table@tag`."""
    catalog, suffix = CATALOGS[sys.argv[1]]
    table, _, tag = table.partition("@")
    sql = f"SELECT * FROM {catalog}.{quoted(database + suffix)}.{quoted(table)}"
    if tag:
        sql += f" FOR VERSION AS OF {literal(tag)}"
    if equality:
        column, value = equality
        sql += f" WHERE {quoted(column)} = {value if re.fullmatch(r'[-.0-9]+', str(value)) else literal(value)}"
    columns, rows = execute(sql)
    # The Hudi view has one more column than its table.
    own = [(index, column["typeSignature"]) for index, column in enumerate(columns) if column["name"] != "_bucket_path"]
    return [[decode(row[index], signature) for index, signature in own] for row in rows]


if __name__ == "__main__":
    answer_with_rows(read, sys.argv[2])
