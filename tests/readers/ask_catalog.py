"""Asks a catalog with pypaimon. It takes the requests of AskCatalog.java that pypaimon can make."""

import json
import sys
from typing import Any

from answers import as_text
from pypaimon import CatalogFactory


def carry_out(options: dict[str, str], request: dict[str, Any]) -> object:
    catalog, name = CatalogFactory.create(options), f"{request.get('database')}.{request.get('table')}"
    match request["do"]:
        case "databases":
            return catalog.list_databases()
        case "tables":
            return catalog.list_tables(request["database"])
        case "partitions":
            return [partition.spec for partition in catalog.list_partitions_paged(name).elements]
        case "read":
            table = catalog.get_table(name)
            builder = (table.copy(request["options"]) if request.get("options") else table).new_read_builder()
            rows = builder.new_read().to_arrow(builder.new_scan().plan().splits())
            return as_text(rows.select(request.get("columns", rows.column_names)).to_pylist())
        case "drop":
            catalog.drop_table(name)
            return "done"
    raise SystemExit(f"unknown request {request}")


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            answer = carry_out(json.loads(line), json.loads(sys.stdin.readline()))
        except Exception as error:
            answer = {"error": f"{error!r}: {error.__cause__}"}
        print(json.dumps(answer), flush=True)
