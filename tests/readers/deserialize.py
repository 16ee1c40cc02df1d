"""Reads Avro with Confluent's own client: deserialize.py REGISTRY_URL.

Each line of the input is a key or a value in base64, and each line of the output is its JSON.
"""

import base64
import json
import sys

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer

deserializer = AvroDeserializer(
    SchemaRegistryClient({"url": sys.argv[1]}), conf={"subject.name.strategy.type": "TOPIC"}
)
for line in sys.stdin:
    print(json.dumps(deserializer(base64.b64decode(line)), default=str))
