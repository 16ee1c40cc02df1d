"""Reads tables with one of Apache Paimon's Python readers: read_tables.py pypaimon|pypaimon-rust."""

import sys
from collections.abc import Iterable

import pyarrow as pa
from answers import Equality, answer_requests
from pypaimon_rust.datafusion import PaimonCatalog


def read_python(warehouse: str, database: str, table: str, equality: Equality | None) -> Iterable[pa.RecordBatch]:
    # Imported here, because that takes a second which the other reader need not wait.
    from pypaimon import CatalogFactory

    builder = CatalogFactory.create({"warehouse": warehouse}).get_table(f"{database}.{table}").new_read_builder()
    if equality:
        builder = builder.with_filter(builder.new_predicate_builder().equal(*equality))
    yield from builder.new_read().to_arrow_batch_reader(builder.new_scan().plan().splits())


def read_rust(warehouse: str, database: str, table: str, equality: Equality | None) -> Iterable[pa.RecordBatch]:
    builder = PaimonCatalog({"warehouse": warehouse}).get_table(f"{database}.{table}").new_read_builder()
    if equality:
        builder = builder.with_filter({"method": "equal", "field": equality[0], "literals": [equality[1]]})
    yield from builder.new_read().read(builder.new_scan().plan().splits())


if __name__ == "__main__":
    answer_requests({"pypaimon": read_python, "pypaimon-rust": read_rust}[sys.argv[1]])
