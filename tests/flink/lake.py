"""What a warehouse holds, in the form of expected.json, and how two of those differ."""

import json
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from case import CaseFailed
from servers import TOOLS

READER = Path(__file__).parents[1] / "readers/ReadTables.java"


class Table(TypedDict):
    columns: list[str]
    primary_keys: list[str]
    partition_keys: list[str]
    rows: list[list[Any]]


Lake = dict[str, Table]


def read(warehouse: Path) -> Lake:
    folders = sorted(schemas.parent for schemas in warehouse.glob("*.db/*/schema"))
    names = [(folder.parent.stem, folder.name) for folder in folders]
    java = ["java", "-XX:TieredStopAtLevel=1", "-cp", f"{TOOLS}/paimon/*", str(READER)]
    requests = f"{warehouse}\n" + "".join(f"{database}\t{table}\n" for database, table in names)
    reader = subprocess.run(java, input=requests, capture_output=True, encoding="utf-8")
    if reader.returncode != 0:
        raise CaseFailed(f"Java Paimon cannot read the tables:\n{reader.stderr}")
    answers = zip(names, folders, reader.stdout.splitlines(), strict=True)
    return {".".join(name): describe(folder, json.loads(rows)) for name, folder, rows in answers}


def describe(folder: Path, rows: list[list[Any]]) -> Table:
    newest = max(folder.glob("schema/schema-*"), key=lambda file: int(file.name.removeprefix("schema-")))
    schema = json.loads(newest.read_bytes())
    return {
        "columns": [f"{field['name']} {type_name(field['type'])}" for field in schema["fields"]],
        "primary_keys": schema["primaryKeys"],
        "partition_keys": schema["partitionKeys"],
        "rows": sorted(rows, key=json.dumps),
    }


def type_name(kind: str | dict[str, Any]) -> str:
    if isinstance(kind, str):
        return kind.removesuffix(" NOT NULL")
    parts = [type_name(kind[part]) for part in ("element", "key", "value") if part in kind]
    return f"{type_name(kind['type'])}<{', '.join(parts)}>"


def to_json(lake: Lake) -> str:
    """With a line for each row, so that a change is easy to review."""
    tables = []
    for name, table in lake.items():
        parts = [f'    "{part}": {show(value)}' for part, value in table.items() if part != "rows"]
        rows = ",".join(f"\n      {show(row)}" for row in table["rows"])
        parts.append(f'    "rows": [{rows}\n    ]')
        tables.append(f"  {show(name)}: {{\n" + ",\n".join(parts) + "\n  }")
    return "{\n" + ",\n".join(tables) + "\n}\n"


def show(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def differences(expected: Lake, found: Lake) -> Iterator[str]:
    for name in sorted(expected.keys() | found.keys()):
        if name not in found:
            yield f"{name}: the table is missing"
        elif name not in expected:
            yield f"{name}: the table is not expected"
        else:
            yield from (f"{name}: {line}" for line in table_differences(expected[name], found[name]))


def table_differences(expected: Table, found: Table) -> Iterator[str]:
    for part in ("primary_keys", "partition_keys"):
        if expected[part] != found[part]:
            yield f"{part}: expected {expected[part]}, found {found[part]}"
    if len(expected["columns"]) != len(found["columns"]):
        yield f"columns: expected {expected['columns']}, found {found['columns']}"
        return
    for wanted, column in zip(expected["columns"], found["columns"], strict=True):
        if wanted != column:
            yield f"expected the column `{wanted}`, found `{column}`"
    yield from row_differences(expected, found)


def row_differences(expected: Table, found: Table) -> Iterator[str]:
    names = [column.split()[0] for column in expected["columns"]]

    def key(row: list[Any]) -> list[Any]:
        return [row[names.index(name)] for name in expected["primary_keys"]]

    extra = without(found["rows"], expected["rows"])
    for row in without(expected["rows"], found["rows"]):
        twin = next((other for other in extra if key(other) == key(row)), None)
        if twin is None:
            yield f"missing row {show(row)}"
            continue
        extra.remove(twin)
        for name, wanted, value in zip(names, row, twin, strict=True):
            if wanted != value:
                yield f"row {show(key(row))}, {name}: expected {show(wanted)}, found {show(value)}"
    yield from (f"extra row {show(row)}" for row in extra)


def without(rows: list[list[Any]], others: list[list[Any]]) -> list[list[Any]]:
    rest = Counter(map(show, rows)) - Counter(map(show, others))
    return [json.loads(row) for row in rest.elements()]
