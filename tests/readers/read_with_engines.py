"""Reads the views with ClickHouse, Polars and Daft: read_with_engines.py READER WAREHOUSE."""

import os
import sys
from typing import Any

import pyarrow as pa
from answers import Equality, answer_requests
from read_views import Batches, folder, literal, open_iceberg, select

# Daft reports its use to its makers unless it is told not to.
os.environ.update(DAFT_ANALYTICS_ENABLED="0", DO_NOT_TRACK="1", SCARF_NO_ANALYTICS="true")
os.environ.update(POLARS_ICEBERG_PLANNER="pyiceberg")


def clickhouse(function: str, location: str, schema: pa.Schema, equality: Equality | None) -> Batches:
    """ClickHouse has one type for text and for bytes, so the result is cast to the view's types."""
    import chdb

    query = select(f"{function}({literal(location)})", equality)
    table = chdb.query(f"{query} SETTINGS output_format_arrow_string_as_string = 0", "ArrowTable")
    if table.num_rows:
        yield from table.cast(schema).to_batches()


def clickhouse_iceberg(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    location = folder(warehouse, database, table)
    return clickhouse("icebergLocal", location, open_iceberg(location).schema().as_arrow(), equality)


def clickhouse_delta(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    from deltalake import DeltaTable

    location = folder(warehouse, database, table)
    return clickhouse("deltaLakeLocal", location, pa.schema(DeltaTable(location).schema().to_arrow()), equality)


def polars_rows(frame: Any, equality: Equality | None) -> Batches:
    import polars

    if equality:
        column, value = equality
        frame = frame.filter(polars.col(column) == polars.Series([value]).cast(frame.collect_schema()[column])[0])
    yield from frame.collect().to_arrow().to_batches()


def polars_iceberg(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    import polars

    return polars_rows(polars.scan_iceberg(open_iceberg(folder(warehouse, database, table))), equality)


def polars_delta(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    import polars

    return polars_rows(polars.scan_delta(folder(warehouse, database, table)), equality)


def daft_iceberg(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    import daft

    frame = daft.read_iceberg(open_iceberg(folder(warehouse, database, table)))
    if equality:
        column, value = equality
        kind = frame.schema()[column].dtype.to_arrow_dtype()
        frame = frame.where(daft.col(column) == daft.lit(pa.scalar(value).cast(kind).as_py()))
    yield from frame.to_arrow().to_batches()


READERS = {
    "ClickHouseIceberg": clickhouse_iceberg,
    "ClickHouseDelta": clickhouse_delta,
    "PolarsIceberg": polars_iceberg,
    "PolarsDelta": polars_delta,
    "OlderPolarsIceberg": polars_iceberg,
    "OlderPolarsDelta": polars_delta,
    "DaftIceberg": daft_iceberg,
}

if __name__ == "__main__":
    answer_requests(READERS[sys.argv[1]], sys.argv[2])
