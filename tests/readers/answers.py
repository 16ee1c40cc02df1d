"""The requests that the reading programs take, and their answers.

A request is a line of stdin: a database, a table and, for a filtered read, a column and its value, separated by tabs.
A line without a tab names the warehouse for the requests after it.
Each answer is a line of JSON: the rows, with every value as text.
"""

import json
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal

import pyarrow as pa

Equality = tuple[str, int | str]
Read = Callable[[str, str, str, Equality | None], Iterable[pa.RecordBatch]]
Rows = Iterable[Iterable[object]]
ReadRows = Callable[[str, str, str, Equality | None], Rows]


def as_numbers(kind: pa.DataType) -> pa.DataType:
    """Python's own dates do not reach as far as the lake's."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(as_numbers(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(as_numbers(member.type)) for member in kind])
    if pa.types.is_timestamp(kind):
        return pa.int64()
    return pa.int32() if pa.types.is_date(kind) else kind


def as_text(value: object) -> object:
    match value:
        case None:
            return None
        case list() | tuple():
            return [as_text(item) for item in value]
        case dict():
            return as_text(list(value.values()))
        case bool():
            return str(value).lower()
        case bytes():
            return value.hex()
        case Decimal():
            return format(value, "f")
        case _:
            return str(value)


def answer_requests(read: Read, warehouse: str = "") -> None:
    def read_rows(warehouse: str, database: str, table: str, equality: Equality | None) -> Rows:
        for batch in read(warehouse, database, table, equality):
            columns = (column.cast(as_numbers(column.type)).to_pylist() for column in batch.columns)
            yield from zip(*columns, strict=True)

    answer_with_rows(read_rows, warehouse)


def answer_with_rows(read: ReadRows, warehouse: str) -> None:
    for request in sys.stdin:
        if "\t" not in request:
            warehouse = request.rstrip("\n")
            continue
        database, table, *condition = request.rstrip("\n").split("\t")
        equality = (condition[0], int(condition[1]) if condition[1].isdigit() else condition[1]) if condition else None
        print(json.dumps(as_text(list(read(warehouse, database, table, equality)))), flush=True)
