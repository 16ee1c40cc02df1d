"""Reads tables through their Iceberg, Delta and Hudi views: read_views.py READER WAREHOUSE|CATALOG-URL.

Each reader imports its own library, since all together take seconds. A store's address and credentials, and a
catalog's token, are in the environment.
"""

import json
import os
import sys
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from answers import Equality, answer_requests

Batches = Iterable[pa.RecordBatch]
ENDPOINT = os.environ.get("AWS_ENDPOINT_URL")
TOKEN = os.environ.get("INLET_TOKEN")


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(value: int | str) -> str:
    return "'" + str(value).replace("'", "''") + "'"


def select(source: str, equality: Equality | None) -> str:
    return f"SELECT * FROM {source}" + (f" WHERE {quoted(equality[0])} = {literal(equality[1])}" if equality else "")


def folder(warehouse: str, database: str, table: str) -> str:
    return f"{warehouse}/{database}.db/{table}"


def credentials() -> tuple[str, str, str]:
    return os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"], os.environ["AWS_REGION"]


@cache
def duck(*extensions: str) -> Any:
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ("httpfs", *extensions):
        found = next(Path(str(files(f"duckdb_extension_{name}"))).rglob("*.duckdb_extension"))
        connection.execute(f"LOAD {literal(str(found))}")
    if ENDPOINT:
        key, secret, region = map(literal, credentials())
        address = literal(ENDPOINT.removeprefix("http://"))
        connection.execute(
            f"CREATE SECRET (TYPE s3, KEY_ID {key}, SECRET {secret}, REGION {region}, ENDPOINT {address},"
            " URL_STYLE 'path', USE_SSL false)"
        )
    return connection


def duckdb_iceberg(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    source = f"iceberg_scan({literal(folder(warehouse, database, table))})"
    yield from duck("avro", "iceberg").execute(select(source, equality)).to_arrow_reader()


def duckdb_catalog(url: str, database: str, table: str, equality: Equality | None) -> Batches:
    connection, access = duck("avro", "iceberg"), f"TOKEN {literal(TOKEN)}" if TOKEN else "AUTHORIZATION_TYPE 'none'"
    options = f"TYPE iceberg, ENDPOINT {literal(url)}, {access}, ACCESS_DELEGATION_MODE 'none'"
    connection.execute(f"ATTACH IF NOT EXISTS '' AS lake ({options})")
    yield from connection.execute(select(f"lake.{quoted(database)}.{quoted(table)}", equality)).to_arrow_reader()


def duckdb_delta(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    source = f"delta_scan({literal(folder(warehouse, database, table))})"
    yield from duck("delta").execute(select(source, equality)).to_arrow_reader()


def iceberg_properties() -> dict[str, str]:
    if not ENDPOINT:
        return {}
    keys = "s3.endpoint", "s3.access-key-id", "s3.secret-access-key", "s3.region"
    return dict(zip(keys, (ENDPOINT, *credentials()), strict=True))


def open_iceberg(location: str) -> Any:
    from pyiceberg.table import StaticTable

    return StaticTable.from_metadata(location, iceberg_properties())


def scan(table: Any, equality: Equality | None, tag: str = "") -> Batches:
    from pyiceberg.expressions import AlwaysTrue, EqualTo

    rows = table.scan(EqualTo(*equality) if equality else AlwaysTrue())
    yield from (rows.use_ref(tag) if tag else rows).to_arrow().to_batches()


def pyiceberg_path(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    """Also reads a tag, which is written `table@tag`."""
    table, _, tag = table.partition("@")
    return scan(open_iceberg(folder(warehouse, database, table)), equality, tag)


def pyiceberg_hadoop(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    return scan(open_iceberg(f"{warehouse}/{database}/{table}"), equality)


def pyiceberg_catalog(url: str, database: str, table: str, equality: Equality | None) -> Batches:
    from pyiceberg.catalog.rest import RestCatalog

    catalog = RestCatalog("lake", uri=url, **iceberg_properties(), **({"token": TOKEN} if TOKEN else {}))
    if (database,) not in catalog.list_namespaces() or (database, table) not in catalog.list_tables((database,)):
        raise LookupError(f"the catalog does not list {database}.{table}")
    return scan(catalog.load_table((database, table)), equality)


def read_delta(location: str, equality: Equality | None, version: int | None = None) -> Batches:
    from deltalake import DeltaTable, QueryBuilder

    table = DeltaTable(location, version, storage_options={"allow_http": "true"} if ENDPOINT else None)
    yield from pa.RecordBatchReader.from_stream(QueryBuilder().register("t", table).execute(select("t", equality)))


def deltalake_path(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    return read_delta(folder(warehouse, database, table), equality)


def hudi_path(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    from hudi import HudiReadOptions, HudiTableBuilder

    builder = HudiTableBuilder.from_base_uri(folder(warehouse, database, table))
    if ENDPOINT:
        builder = builder.with_storage_option("aws_allow_http", "true")
    filters = [(equality[0], "=", str(equality[1]))] if equality else []
    for batch in builder.build().read(HudiReadOptions(filters=filters)):
        yield batch.drop_columns(["_bucket_path"])


def history(warehouse: str, database: str, table: str, _equality: Equality | None) -> Batches:
    """Reads every state that either view lists. The answer has the format and the number of rows of each."""
    location = folder(warehouse, database, table)
    iceberg = open_iceberg(location)
    counts = [("iceberg", len(iceberg.scan(snapshot_id=it.snapshot_id).to_arrow())) for it in iceberg.snapshots()]
    for commit in sorted(Path(location, "_delta_log").glob("*.json")):
        counts.append(("delta", sum(map(len, read_delta(location, None, int(commit.stem))))))
    yield pa.record_batch(list(zip(*counts, strict=True)), ["format", "rows"])


def planned(warehouse: str, database: str, table: str, equality: Equality | None) -> Batches:
    """The answer has the number of files that each view's statistics leave for the equality."""
    from deltalake import DeltaTable
    from pyiceberg.expressions import EqualTo

    if not equality:
        raise ValueError("the request has no filter")
    location, (column, value) = folder(warehouse, database, table), equality
    iceberg = list(open_iceberg(location).scan(EqualTo(column, value)).plan_files())
    files = pa.table(DeltaTable(location).get_add_actions(flatten=True)).to_pylist()
    delta = [file for file in files if file[f"min.{column}"] <= value <= file[f"max.{column}"]]
    yield pa.record_batch([[len(iceberg)], [len(delta)]], ["iceberg", "delta"])


def read_files(paths: Iterable[str], columns: list[str]) -> Batches:
    from pyarrow.parquet import ParquetFile

    for path in paths:
        yield from ParquetFile(path).iter_batches(columns=columns)


def iceberg_appends(warehouse: str, database: str, table: str, _equality: Equality | None) -> Batches:
    from pyiceberg.manifest import ManifestEntryStatus
    from pyiceberg.table.snapshots import Operation

    iceberg = open_iceberg(folder(warehouse, database, table))
    added = [
        entry.data_file.file_path.removeprefix("file:")
        for snapshot in iceberg.snapshots()
        if snapshot.summary.operation == Operation.APPEND
        for manifest in snapshot.manifests(iceberg.io)
        if manifest.added_snapshot_id == snapshot.snapshot_id
        for entry in manifest.fetch_manifest_entry(iceberg.io)
        if entry.status == ManifestEntryStatus.ADDED
    ]
    return read_files(added, [field.name for field in iceberg.schema().fields])


def delta_appends(warehouse: str, database: str, table: str, _equality: Equality | None) -> Batches:
    from deltalake import DeltaTable

    location = folder(warehouse, database, table)
    commits = sorted(Path(location, "_delta_log").glob("*.json"))
    actions = [json.loads(line) for commit in commits for line in commit.read_text().splitlines()]
    added = [f"{location}/{unquote(it['add']['path'])}" for it in actions if it.get("add", {}).get("dataChange")]
    return read_files(added, [field.name for field in DeltaTable(location).schema().fields])


READERS = {
    "DuckIceberg": duckdb_iceberg,
    "DuckCatalog": duckdb_catalog,
    "DuckDelta": duckdb_delta,
    "PyIceberg": pyiceberg_path,
    "PyIcebergHadoop": pyiceberg_hadoop,
    "PyIcebergCatalog": pyiceberg_catalog,
    "DeltaLake": deltalake_path,
    "HudiRs": hudi_path,
    "History": history,
    "Planned": planned,
    "IcebergAppends": iceberg_appends,
    "DeltaAppends": delta_appends,
}

if __name__ == "__main__":
    answer_requests(READERS[sys.argv[1]], sys.argv[2])
