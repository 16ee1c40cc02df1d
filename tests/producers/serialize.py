"""Serializes messages with Confluent's own client: serialize.py REGISTRY_URL.

Each line of the input is a batch: `{"topic": T, "key": SCHEMA, "value": SCHEMA, "messages": [[KEY, VALUE], ...]}`.
A SCHEMA is `{"type": "AVRO" or "JSON", "schema": ..., "references": {NAME: SCHEMA}}`.
Without a SCHEMA, text is sent as it is.
It may also be `{"type": "PROTOBUF", "files": {NAME: TEXT}, "message": FULL_NAME}`. With `"stays_binary": true`, the
registry answers with descriptors and not with text. With `"descriptor_file": PATH`, there is no registry or framing.
Each line of the output is a batch's messages, as pairs of base64 or null.
"""

import base64
import json
import sys
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

import protobuf_types
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.serialization import MessageField, SerializationContext, StringSerializer

REGISTRY = SchemaRegistryClient({"url": sys.argv[1]})
# An object such as `{"$date": "2024-02-29"}` stands for a value that JSON has no type for.
TAGS: dict[str, Callable[[str], Any]] = {
    "$bytes": bytes.fromhex,
    "$date": date.fromisoformat,
    "$decimal": Decimal,
    "$float": float,
    "$time": time.fromisoformat,
    "$timestamp": datetime.fromisoformat,
    "$uuid": UUID,
}


def untag(members: dict[str, Any]) -> Any:
    tag = next(iter(members), "")
    return TAGS[tag](members[tag]) if tag in TAGS else members


def schema_of(described: dict[str, Any]) -> Schema:
    """Registers the schema's references, each under its own name."""
    references = []
    for name, reference in described.get("references", {}).items():
        schema = schema_of(reference)
        REGISTRY.register_schema(name, schema)
        references.append(SchemaReference(name, name, REGISTRY.lookup_schema(name, schema).version))
    return Schema(json.dumps(described["schema"]), described["type"], references)


def serializer_for(described: dict[str, Any] | None) -> Any:
    if described is None:
        return StringSerializer()
    if described["type"] == "PROTOBUF":
        return protobuf_types.serializer_for(described, REGISTRY, sys.argv[1])
    config = {"subject.name.strategy.type": "TOPIC"}
    kinds: dict[str, Any] = {"AVRO": AvroSerializer, "JSON": JSONSerializer}
    return kinds[described["type"]](schema_registry_client=REGISTRY, schema_str=schema_of(described), conf=config)


def serialize(batch: dict[str, Any], field: MessageField, values: list[Any]) -> list[str | None]:
    serializer, context = serializer_for(batch.get(field.value)), SerializationContext(batch["topic"], field)
    return [None if value is None else base64.b64encode(serializer(value, context)).decode() for value in values]


for line in sys.stdin:
    batch = json.loads(line, object_hook=untag)
    keys = serialize(batch, MessageField.KEY, [key for key, _ in batch["messages"]])
    values = serialize(batch, MessageField.VALUE, [value for _, value in batch["messages"]])
    print(json.dumps(list(zip(keys, values, strict=True))))
