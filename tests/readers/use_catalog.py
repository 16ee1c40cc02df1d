"""Uses a Hive metastore, Glue or an Iceberg REST catalog, of which it knows only the address.

Each request is two lines: the catalog's URL, as `--catalog` takes it, and a JSON object with a `database`, a `table`
and what to `do`. The answer is a line of JSON, which is an object with an `error` if a library raises an exception.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qs, urlsplit

import boto3
import pyarrow as pa
from answers import as_text
from deltalake import DeltaTable, QueryBuilder
from hive_metastore import ThriftHiveMetastore, ttypes
from pyiceberg.catalog.glue import GlueCatalog
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.table import StaticTable
from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.transport.TSocket import TSocket
from thrift.transport.TTransport import TBufferedTransport

Entry = dict[str, Any]
REGION, KEY = "us-east-1", "tester"


class Hive:
    def __init__(self, url: str) -> None:
        self.port = urlsplit(url).port

    @contextmanager
    def client(self) -> Iterator[Any]:
        transport = TBufferedTransport(TSocket("127.0.0.1", self.port))
        transport.open()
        try:
            yield ThriftHiveMetastore.Client(TBinaryProtocol(transport))
        finally:
            transport.close()

    def tables(self, database: str) -> list[str]:
        with self.client() as client:
            return list(client.get_all_tables(database))

    def entry(self, database: str, table: str) -> Entry:
        with self.client() as client:
            found = client.get_table_req(ttypes.GetTableRequest(database, table)).table
            partitions = client.get_partitions(database, table, -1) if found.partitionKeys else []
        return {
            "parameters": found.parameters,
            "path": found.sd.serdeInfo.parameters.get("path"),
            "columns": [column.name for column in found.sd.cols],
            "types": [column.type for column in found.sd.cols],
            "partitions": sorted(partition.values[0] for partition in partitions),
        }

    def iceberg_table(self, database: str, table: str) -> Any:
        # pyiceberg's own client makes a call that Hive 4.0.1 has removed.
        return StaticTable.from_metadata(self.entry(database, table)["parameters"]["metadata_location"])

    def create(self, database: str, table: str) -> None:
        storage = ttypes.StorageDescriptor([ttypes.FieldSchema("theirs", "int")], serdeInfo=ttypes.SerDeInfo())
        with self.client() as client:
            with suppress(ttypes.AlreadyExistsException):
                client.create_database(ttypes.Database(database))
            client.create_table(ttypes.Table(table, database, sd=storage, partitionKeys=[], parameters={}))

    def drop(self, database: str, table: str) -> None:
        with self.client() as client:
            client.drop_table(database, table, True)


class Glue:
    def __init__(self, url: str) -> None:
        endpoint = parse_qs(urlsplit(url).query)["endpoint"][0]
        self.client = boto3.client(
            "glue", REGION, endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=KEY
        )

    def tables(self, database: str) -> list[str]:
        with suppress(self.client.exceptions.EntityNotFoundException):
            return [table["Name"] for table in self.client.get_tables(DatabaseName=database)["TableList"]]
        return []

    def entry(self, database: str, table: str) -> Entry:
        found = self.client.get_table(DatabaseName=database, Name=table)["Table"]
        partitions = self.client.get_partitions(DatabaseName=database, TableName=table)["Partitions"]
        storage = found["StorageDescriptor"]
        return {
            "parameters": found.get("Parameters", {}),
            "path": storage.get("SerdeInfo", {}).get("Parameters", {}).get("path"),
            "columns": [column["Name"] for column in storage["Columns"]],
            "partitions": sorted(partition["Values"][0] for partition in partitions),
        }

    def iceberg_table(self, database: str, table: str) -> Any:
        return GlueCatalog("glue", client=self.client).load_table((database, table))

    def create(self, database: str, table: str) -> None:
        with suppress(self.client.exceptions.AlreadyExistsException):
            self.client.create_database(DatabaseInput={"Name": database})
        storage = {"Columns": [{"Name": "theirs", "Type": "int"}]}
        self.client.create_table(DatabaseName=database, TableInput={"Name": table, "StorageDescriptor": storage})

    def drop(self, database: str, table: str) -> None:
        self.client.delete_table(DatabaseName=database, Name=table)


class Rest:
    def __init__(self, url: str) -> None:
        self.catalog = RestCatalog("rest", uri=url.partition("?")[0])

    def tables(self, database: str) -> list[str]:
        exists = self.catalog.namespace_exists(database)
        return [name[-1] for name in self.catalog.list_tables(database)] if exists else []

    def entry(self, database: str, table: str) -> Entry:
        found = self.iceberg_table(database, table)
        return {"parameters": found.properties, "columns": found.schema().column_names}

    def iceberg_table(self, database: str, table: str) -> Any:
        return self.catalog.load_table((database, table))

    def create(self, database: str, table: str) -> None:
        self.catalog.create_namespace_if_not_exists(database)
        self.catalog.create_table((database, table), pa.schema([("theirs", pa.int32())]))

    def drop(self, database: str, table: str) -> None:
        self.catalog.drop_table((database, table))


def rows(table: pa.Table) -> object:
    return as_text(table.to_pylist())


def carry_out(catalog: Hive | Glue | Rest, request: dict[str, str]) -> object:
    name = request["database"], request.get("table", "")
    match request["do"]:
        case "tables":
            return sorted(catalog.tables(name[0]))
        case "entry":
            return catalog.entry(*name)
        case "read iceberg":
            table = catalog.iceberg_table(*name)
            scan = table.scan(snapshot_id=table.refs()[request["tag"]].snapshot_id if "tag" in request else None)
            return rows(scan.to_arrow())
        case "read delta":
            query = QueryBuilder().register("t", DeltaTable(catalog.entry(*name)["path"])).execute("SELECT * FROM t")
            return rows(pa.table(query.read_all()))
        case "empty":
            catalog.iceberg_table(*name).delete()
        case "create":
            catalog.create(*name)
        case "drop":
            catalog.drop(*name)
        case other:
            raise AssertionError(other)
    return "done"


if __name__ == "__main__":
    for line in sys.stdin:
        url, request = line.strip(), json.loads(next(sys.stdin))
        try:
            catalog = Hive(url) if url.startswith("thrift") else Glue(url) if url.startswith("glue") else Rest(url)
            answer = carry_out(catalog, request)
        except Exception as failure:
            answer = {"error": repr(failure)}
        print(json.dumps(answer), flush=True)
