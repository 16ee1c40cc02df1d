"""Kafka: the changes of the orders as Debezium's JSON. Run by itself, it is the peer."""

import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import servers
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from measure import MOST_MEBIBYTES, Peer, measure
from orders import Order, changed_orders, checksum, sums_of
from trials import Target, judge, trials

CATCH_UP, FILE_DECODE = Target(times_the_floor=4.3), Target(300_000)
# Without a schema, dates and times arrive as numbers.
BARE_TIMES = {"day": "EXTRACT(DAY FROM to_timestamp(ship_on * 86400))", "minute": "created_at / 60000000 % 60"}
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


def produce(address: str, file: Path, rows: int, changes: int, with_schema: bool) -> tuple[int, list[str]]:
    """Writes to the file, and to the topic of its stem. Returns the number of messages, and the checksum."""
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
    with file.open("w") as lines:
        for i, old, new in changed_orders(rows, changes, table):
            op = "c" if old is None else "d" if new is None else "u"
            value = f'{start}{{"before":{row(old)},"after":{row(new)},{shared},"op":"{op}",{times}{end}'
            producer.produce(file.stem, value, f'{key_start}{{"id":{i}}}{end}')
            print(value, file=lines)
            count += 1
            while len(producer) > 20_000:
                producer.poll(0.01)
    producer.flush()
    return count, sums_of(table.values())


def replay(inlet: str, address: str, folder: Path, rows: int, changes: int, with_schema: bool, to_lake: bool) -> bool:
    topic, shown = ("typed", ", schemas") if with_schema else ("plain", "")
    file = folder / f"{topic}.jsonl"
    # Apart, since a child's peak memory starts at its parent's.
    with ProcessPoolExecutor(1) as apart:
        count, sums = apart.submit(produce, address, file, rows, changes, with_schema).result()
    client = Peer("librdkafka", [sys.executable, __file__, address, topic, str(count)])
    if to_lake:
        query = checksum("bench.orders", price="CAST(price AS DECIMAL(12, 2))", **{} if with_schema else BARE_TIMES)
        with trials(inlet, f"kafka://{address}/{topic}") as lakes:
            target = Target() if with_schema else CATCH_UP
            return lakes.sync(f"kafka catch-up{shown}", count, (query, sums), client, target)

    def decode(source: dict[str, str], peer: Peer, target: Target) -> bool:
        # A file for each run, since a pipeline resumes where it has stopped.
        pipelines = [folder / f"{topic}-{source['type']}-{nth}.yaml" for nth in range(3)]
        for pipeline in pipelines:
            pipeline.write_text(json.dumps({"source": source, "sink": {"type": "values", "print.enabled": False}}))
        runs = {MOST_MEBIBYTES: [measure([inlet, "run", pipeline, "--once"]) for pipeline in pipelines]}
        return judge(f"{source['type']} decode{shown}", count, runs, peer.name, measure(peer.command), target)

    target = Target() if with_schema else FILE_DECODE
    met = decode({"type": "file", "path": str(file), "primary-key": "id"}, Peer("wc -l", ["wc", "-l", file]), target)
    return decode({"type": "kafka", "properties.bootstrap.servers": address, "topic": topic}, client, Target()) and met


def run(inlet: str, rows: int, changes: int, to_lake: bool = True) -> bool:
    """Unless they go `to_lake`, the messages are only decoded."""
    with servers.kafka() as address, tempfile.TemporaryDirectory(prefix="inlet-bench-") as folder:
        plain = replay(inlet, address, Path(folder), rows, changes, False, to_lake)
        return replay(inlet, address, Path(folder), rows, changes // SHARE_WITH_SCHEMA, True, to_lake) and plain


def download(address: str, topic: str, count: str) -> None:
    consumer = Consumer({"bootstrap.servers": address, "group.id": "peer", "fetch.queue.backoff.ms": 10})
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
    left = int(count)
    while left > 0:
        left -= len(consumer.consume(min(left, 1000)))


if __name__ == "__main__":
    download(*sys.argv[1:])
