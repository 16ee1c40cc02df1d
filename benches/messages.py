"""Kafka: the changes of the orders as Debezium's JSON. Run by itself, it is the peer."""

import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal
from pathlib import Path

import servers
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from measure import Peer, check, compare
from orders import CHECKSUM, Order, churn, order

LEAST_DECODED_PER_CPU_SECOND = 300_000
# A message with its schema is five times as long.
SHARE_WITH_SCHEMA = 4
COLUMNS = (
    "id int64, customer_id int32, status string, quantity int16, price bytes org.apache.kafka.connect.data.Decimal, "
    "weight double, gift boolean, ship_on int32 io.debezium.time.Date, "
    "created_at int64 io.debezium.time.MicroTimestamp, email string, token string, note string"
)
SOURCE = {
    **{"version": "3.7.1.Final", "connector": "mysql", "name": "bench", "ts_ms": 1767225600000, "snapshot": "false"},
    **{"db": "bench", "sequence": None, "ts_us": 1767225600000000, "ts_ns": 1767225600000000000, "table": "orders"},
    **{"server_id": 1, "gtid": None, "file": "binlog.000002", "pos": 123456789, "row": 0, "thread": 9, "query": None},
}


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def field(name: str, kind: str, logical: str = "") -> dict[str, object]:
    described = {"name": logical, "version": 1} if logical else {}
    parameters = {"parameters": {"scale": "2", "connect.decimal.precision": "12"}} if kind == "bytes" else {}
    return {"type": kind, "optional": True, **described, **parameters, "field": name}


def struct(name: str, fields: list[dict[str, object]]) -> dict[str, object]:
    return {"type": "struct", "fields": fields, "optional": True, "name": f"bench.bench.orders.{name}", "field": name}


def row(image: Order | None) -> str:
    if image is None:
        return "null"
    members = {("price" if name == "cents" else name): value for name, value in image._asdict().items()}
    return compact(members | {"price": image.cents / 100})


def produce(address: str, topic: str, rows: int, changes: int, with_schema: bool) -> tuple[int, list[str]]:
    """Returns the number of messages, and the checksum of the table that they make."""
    columns = [field(*column.split()) for column in COLUMNS.split(", ")]
    source = struct(
        "source", [field(name, "int64" if isinstance(it, int) else "string") for name, it in SOURCE.items()]
    )
    envelope = struct("Envelope", [struct("before", columns), struct("after", columns), source, field("op", "string")])
    key_start, start = (
        f'{{"schema":{compact(it)},"payload":' * with_schema for it in (struct("Key", columns[:1]), envelope)
    )
    end, times = "}" * with_schema, compact({name: SOURCE[name] for name in ("ts_ms", "ts_us", "ts_ns")})[1:]
    shared = f'"source":{compact(SOURCE)},"transaction":null'
    producer, count = Producer({"bootstrap.servers": address, "linger.ms": 20, "log_level": 0}), 0
    table: dict[int, Order] = {}
    for operation, ids in churn(rows, changes):
        for i in ids:
            old = None if operation == "insert" else table.pop(i, None) or order(i)
            new = order(i) if old is None else old.paid() if operation == "update" else None
            table.update({i: new} if new else {})
            op = "c" if old is None else operation[0]
            value = f'{start}{{"before":{row(old)},"after":{row(new)},{shared},"op":"{op}",{times}{end}'
            producer.produce(topic, value, f'{key_start}{{"id":{i}}}{end}')
            count += 1
        while len(producer) > 20_000:
            producer.poll(0.01)
    producer.flush()
    kept = table.values()
    price, letters = Decimal(sum(it.cents for it in kept)).scaleb(-2), sum(len(it.status) * it.quantity for it in kept)
    sums = len(kept), sum(table), price, letters, sum(it.note is not None for it in kept), min(it.token for it in kept)
    return count, [str(value) for value in sums]


def replay(inlet: str, address: str, rows: int, changes: int, with_schema: bool) -> bool:
    topic, shown = ("typed", ", schemas") if with_schema else ("plain", "")
    # Apart, since a child's peak memory starts at its parent's.
    with ProcessPoolExecutor(1) as apart:
        count, sums = apart.submit(produce, address, topic, rows, changes, with_schema).result()
    peer = Peer("librdkafka", [sys.executable, __file__, address, topic, str(count)])
    with tempfile.TemporaryDirectory(prefix="inlet-bench-") as folder:
        blocks = {
            "source": {"type": "kafka", "properties.bootstrap.servers": address, "topic": topic},
            "sink": {"type": "values", "print.enabled": False},
            "pipeline": {"state": f"{folder}/state"},
        }
        Path(folder, "discard.yaml").write_text(json.dumps(blocks))
        discard = [inlet, "run", f"{folder}/discard.yaml", "--once"]
        decoded = compare(f"kafka decode{shown}", count, peer, discard, LEAST_DECODED_PER_CPU_SECOND)
        sync = [inlet, "sync", f"kafka://{address}/{topic}", f"{folder}/lake", "--once"]
        written = compare(f"kafka catch-up{shown}", count, peer, sync)
        query = CHECKSUM.format(table="bench.orders", id="id", price="CAST(price AS DECIMAL(12, 2))")
        check(inlet, f"{folder}/lake", query, sums)
    return decoded and written


def run(inlet: str, rows: int, changes: int) -> bool:
    with servers.kafka() as address:
        met = replay(inlet, address, rows, changes, with_schema=False)
        # For the record only: here most of the time goes into fetching the same schema again and again.
        replay(inlet, address, rows, changes // SHARE_WITH_SCHEMA, with_schema=True)
        return met


def download(address: str, topic: str, count: str) -> None:
    consumer = Consumer({"bootstrap.servers": address, "group.id": "peer", "fetch.queue.backoff.ms": 10})
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
    left = int(count)
    while left > 0:
        left -= len(consumer.consume(min(left, 1000)))


if __name__ == "__main__":
    download(*sys.argv[1:])
