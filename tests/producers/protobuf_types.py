"""Compiles `.proto` text with `protoc`, and serializes messages of its types with Confluent's own client."""

import base64
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

PROTOC = Path(sys.prefix).parent / "protoc/bin/protoc"
# Confluent's client has loaded these files. Each comes after those that it imports.
KNOWN_FILES = [
    *(f"google/protobuf/{name}.proto" for name in ("any", "descriptor", "duration", "struct", "timestamp", "wrappers")),
    *("google/type/date.proto", "google/type/money.proto", "confluent/meta.proto", "confluent/type/decimal.proto"),
]


def compile_files(files: dict[str, str]) -> Any:
    """Returns a descriptor set with the files and their imports."""
    known = descriptor_pb2.FileDescriptorSet()
    for name in KNOWN_FILES:
        descriptor_pool.Default().FindFileByName(name).CopyToProto(known.file.add())
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        Path(folder, "known").write_bytes(known.SerializeToString())
        command = [str(PROTOC), "-I.", "--descriptor_set_in=known", "--include_imports", "-oall", *files]
        subprocess.run(command, cwd=folder, check=True)
        return descriptor_pb2.FileDescriptorSet.FromString(Path(folder, "all").read_bytes())


def serializer_for(described: dict[str, Any], registry: Any, url: str) -> Callable[[Any, Any], bytes]:
    """The serializer takes a message in Protobuf's JSON form."""
    compiled, pool = compile_files(described["files"]), descriptor_pool.DescriptorPool()
    for file in compiled.file:
        pool.Add(file)
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(described["message"]))

    def parse(value: Any) -> Any:
        return json_format.ParseDict(value, kind(), descriptor_pool=pool)

    if "descriptor_file" in described:
        Path(described["descriptor_file"]).write_bytes(compiled.SerializeToString())
        return lambda value, _: bytes(parse(value).SerializeToString())
    if not described.get("stays_binary"):
        files = described["files"].items()
        texts = {base64.b64encode(pool.FindFileByName(name).serialized_pb).decode(): text for name, text in files}
        connection = HTTPConnection(urlsplit(url).netloc)
        connection.request("POST", "/texts", json.dumps(texts))
        connection.getresponse().read()
        connection.close()
    serializer = ProtobufSerializer(kind, registry, {"subject.name.strategy.type": "TOPIC"})
    return lambda value, context: bytes(serializer(parse(value), context))
