"""Reads tables with one of Apache Paimon's Python readers.

Usage: read_tables.py pypaimon|pypaimon-rust WAREHOUSE, with one request on each line of stdin: a database, a table and,
for a filtered read, a column and its value, separated by tabs. Each answer is a line of JSON: the rows, with every
value as text.
"""

import json
import sys
from collections.abc import Iterable
from decimal import Decimal

import pyarrow as pa
from pypaimon_rust.datafusion import PaimonCatalog

Equality = tuple[str, int | str]


def read_python(warehouse: str, name: str, equality: Equality | None) -> Iterable[pa.RecordBatch]:
    # Imported here, because that takes a second which the other reader need not wait.
    from pypaimon import CatalogFactory

    builder = CatalogFactory.create({"warehouse": warehouse}).get_table(name).new_read_builder()
    if equality:
        builder = builder.with_filter(builder.new_predicate_builder().equal(*equality))
    yield from builder.new_read().to_arrow_batch_reader(builder.new_scan().plan().splits())


def read_rust(warehouse: str, name: str, equality: Equality | None) -> Iterable[pa.RecordBatch]:
    builder = PaimonCatalog({"warehouse": warehouse}).get_table(name).new_read_builder()
    if equality:
        builder = builder.with_filter({"method": "equal", "field": equality[0], "literals": [equality[1]]})
    yield from builder.new_read().read(builder.new_scan().plan().splits())


def as_numbers(kind: pa.DataType) -> pa.DataType:
    """Python's own dates do not reach as far as the lake's."""
    if pa.types.is_list(kind):
        return pa.list_(as_numbers(kind.value_type))
    if pa.types.is_timestamp(kind):
        return pa.int64()
    return pa.int32() if pa.types.is_date(kind) else kind


def as_text(value: object) -> object:
    match value:
        case None:
            return None
        case list() | tuple():
            return [as_text(item) for item in value]
        case bool():
            return str(value).lower()
        case bytes():
            return value.hex()
        case Decimal():
            return format(value, "f")
        case _:
            return str(value)


def main() -> None:
    read = {"pypaimon": read_python, "pypaimon-rust": read_rust}[sys.argv[1]]
    for request in sys.stdin:
        database, table, *condition = request.rstrip("\n").split("\t")
        equality = (condition[0], int(condition[1]) if condition[1].isdigit() else condition[1]) if condition else None
        rows: list[tuple[object, ...]] = []
        for batch in read(sys.argv[2], f"{database}.{table}", equality):
            rows.extend(
                zip(*(column.cast(as_numbers(column.type)).to_pylist() for column in batch.columns), strict=True)
            )
        print(json.dumps(as_text(rows)))


if __name__ == "__main__":
    main()
