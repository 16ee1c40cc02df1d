"""Kafka: the same changes as Debezium's JSON, and as plain Avro and Protobuf that Confluent's serializers write."""

import base64
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import messages
import servers
from confluent_kafka import Producer
from measure import Usage, check, measure, median, meets, print_line
from orders import Order, changed_orders, checksum

LEAST_TIMES_JSON = 2
TURNS = 5
BATCH_MESSAGES = 100_000
HERE = Path(__file__).parent
PYTHON = servers.TOOLS / "serializers/bin/python"
AVRO_COLUMNS = {
    **{"id": "long", "customer_id": "int", "status": "string", "quantity": "int"},
    "price": {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2},
    **{"weight": "double", "gift": "boolean", "ship_on": {"type": "int", "logicalType": "date"}},
    "created_at": {"type": "long", "logicalType": "timestamp-micros"},
    **{"email": "string", "token": "string", "note": ["null", "string"]},
}


def avro_schema(name: str, columns: list[str]) -> dict[str, Any]:
    fields = [{"name": column, "type": AVRO_COLUMNS[column]} for column in columns]
    return {"type": "AVRO", "schema": {"type": "record", "name": name, "fields": fields}}


def protobuf_schema(name: str) -> dict[str, Any]:
    files = {"orders.proto": (HERE / "workloads/orders.proto").read_text()}
    return {"type": "PROTOBUF", "files": files, "message": f"bench.{name}"}


def row(order: Order, **columns: object) -> dict[str, Any]:
    return {name: value for name, value in order._asdict().items() if name != "cents"} | columns


def avro_row(order: Order) -> dict[str, Any]:
    return row(order, price={"$decimal": f"{order.cents}e-2"})


def protobuf_row(order: Order) -> dict[str, Any]:
    unscaled = order.cents.to_bytes(order.cents.bit_length() // 8 + 1)
    day = date(1970, 1, 1) + timedelta(order.ship_on)
    return row(
        order,
        price={"value": base64.b64encode(unscaled).decode(), "scale": 2},
        ship_on={"year": day.year, "month": day.month, "day": day.day},
        created_at=(datetime.fromtimestamp(0, UTC) + timedelta(microseconds=order.created_at)).isoformat(),
    )


# By topic: the schemas of its keys and values, and how an order becomes a value.
FORMATS: dict[str, tuple[dict[str, Any], dict[str, Any], Callable[[Order], dict[str, Any]]]] = {
    "avro": (avro_schema("OrderKey", ["id"]), avro_schema("Order", list(AVRO_COLUMNS)), avro_row),
    "protobuf": (protobuf_schema("OrderKey"), protobuf_schema("Order"), protobuf_row),
}


@contextmanager
def registry() -> Iterator[str]:
    """The tests' stand-in, which ends when its input is closed."""
    command = [PYTHON, HERE / "../tests/servers/schema_registry.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


def produce(address: str, registry_url: str, topic: str, rows: int, changes: int) -> None:
    """Sends each new row as a message, and each delete as a tombstone."""
    key, value, convert = FORMATS[topic]
    pairs = (({"id": i}, convert(new) if new else None) for i, _, new in changed_orders(rows, changes, {}))
    producer = Producer({"bootstrap.servers": address, "linger.ms": 20, "log_level": 0})
    while batch := list(islice(pairs, BATCH_MESSAGES)):
        request = json.dumps({"topic": topic, "key": key, "value": value, "messages": batch})
        command: servers.Command = [PYTHON, HERE / "../tests/producers/serialize.py", registry_url]
        for key_text, value_text in json.loads(subprocess.check_output(command, input=request, text=True)):
            producer.produce(topic, base64.b64decode(value_text) if value_text else None, base64.b64decode(key_text))
            while len(producer) > 20_000:
                producer.poll(0.01)
    producer.flush()


def decode(inlet: str, pipeline: Path, source: dict[str, str]) -> Usage:
    pipeline.write_text(json.dumps({"source": source, "sink": {"type": "values", "print.enabled": False}}))
    return measure([inlet, "run", pipeline, "--once"])


def run(inlet: str, rows: int, changes: int) -> bool:
    with servers.kafka() as address, registry() as url, tempfile.TemporaryDirectory(prefix="inlet-bench-") as name:
        folder = Path(name)
        # Apart, since a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(2) as apart:
            sending = [apart.submit(produce, address, url, topic, rows, changes) for topic in FORMATS]
            count, sums = apart.submit(messages.produce, address, folder / "json.jsonl", rows, changes, False).result()
            for sent in sending:
                sent.result()
        for topic in FORMATS:
            lake = folder / f"lake-{topic}"
            measure([inlet, "sync", f"kafka://{address}/{topic}?schema.registry.url={url}", lake, "--once"])
            check(inlet, lake, checksum(f"default.{topic}", price="CAST(price AS DECIMAL(12, 2))"), sums)
        # The formats take turns, so that a slow stretch of the machine meets them all.
        runs: dict[str, list[Usage]] = {topic: [] for topic in ("json", *FORMATS)}
        for turn in range(TURNS):
            for topic, usages in runs.items():
                source = {"type": "kafka", "properties.bootstrap.servers": address, "topic": topic}
                usages.append(decode(inlet, folder / f"{topic}-{turn}.yaml", source | {"schema.registry.url": url}))
    baseline, targets = median(runs.pop("json")), {}
    print_line("kafka decode, Debezium's JSON", count, baseline)
    for topic, usages in runs.items():
        print_line(f"kafka decode, {topic}", count, median(usages))
        ratio = baseline.cpu_seconds / median(usages).cpu_seconds
        print(f"  {ratio:.2f} times the rows per CPU-second of Debezium's JSON", flush=True)
        targets[f"{topic} at {LEAST_TIMES_JSON} times the rate of Debezium's JSON"] = ratio >= LEAST_TIMES_JSON
    return meets(targets)
