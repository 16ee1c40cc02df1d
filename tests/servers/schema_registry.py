"""A stand-in for Confluent's schema registry, written from its documentation.

It prints its port, and ends when its input is closed. It neither parses schemas nor checks their compatibility.
`POST /fault` with `{"status": S, "count": N}` makes the next N reads of a schema fail. `GET /reads` counts those reads.
`POST /frozen` with `{"frozen": true}` makes it refuse further versions of a subject as incompatible.
The real registry turns a Protobuf descriptor into text. This one is given the texts, by descriptor, in `POST /texts`.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote, urlsplit

Json = dict[str, Any]
LOCK = threading.Lock()
# A schema's id is its position here, plus one.
SCHEMAS: list[Json] = []
# The ids of each subject's versions.
SUBJECTS: dict[str, list[int]] = {}
TEXTS: dict[str, str] = {}
MODE = {"frozen": False}
FAULT = {"status": 0, "count": 0}
READS = {"reads": 0}


def error(code: int, status: int = 404) -> tuple[int, Json]:
    return status, {"error_code": code, "message": "the stand-in refuses this request"}


def schema_in(request: Json) -> Json:
    """Like the real registry, this leaves out the type of an Avro schema, and an empty list of references."""
    return {
        name: request[name]
        for name in ("schema", "schemaType", "references")
        if request.get(name) not in (None, [], "AVRO")
    }


def version_of(subject: str, schema_id: int) -> tuple[int, Json]:
    version = SUBJECTS[subject].index(schema_id) + 1
    return 200, {"subject": subject, "version": version, "id": schema_id, **SCHEMAS[schema_id - 1]}


def read(path: list[str]) -> tuple[int, Json]:
    if path == ["reads"]:
        return 200, READS
    READS["reads"] += 1
    if FAULT["count"] > 0:
        FAULT["count"] -= 1
        return error(40403 if FAULT["status"] == 404 else 50001, FAULT["status"])
    match path:
        case ["schemas", "ids", schema_id]:
            return (200, SCHEMAS[int(schema_id) - 1]) if 0 < int(schema_id) <= len(SCHEMAS) else error(40403)
        case ["subjects", subject, "versions", version] if subject in SUBJECTS:
            ids = SUBJECTS[subject]
            number = len(ids) if version == "latest" else int(version)
            return version_of(subject, ids[number - 1]) if 0 < number <= len(ids) else error(40402)
        case _:
            return error(40401)


def write(path: list[str], request: Json) -> tuple[int, Json]:
    schema = schema_in(request)
    match path:
        case ["fault"]:
            FAULT.update(request)
            return 200, {}
        case ["texts"]:
            TEXTS.update(request)
            return 200, {}
        case ["frozen"]:
            MODE.update(request)
            return 200, {}
        case ["subjects", subject, "versions"] if MODE["frozen"] and subject in SUBJECTS and schema not in SCHEMAS:
            return error(409, 409)
        case ["subjects", subject, "versions"]:
            if schema not in SCHEMAS:
                SCHEMAS.append(schema)
            schema_id, ids = SCHEMAS.index(schema) + 1, SUBJECTS.setdefault(subject, [])
            if schema_id not in ids:
                ids.append(schema_id)
            return version_of(subject, schema_id)
        case ["subjects", subject] if subject in SUBJECTS:
            known = [schema_id for schema_id in SUBJECTS[subject] if SCHEMAS[schema_id - 1] == schema]
            return version_of(subject, known[0]) if known else error(40403)
        case _:
            return error(40401)


class Handler(BaseHTTPRequestHandler):
    def answer(self) -> None:
        path = [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with LOCK:
            status, answer = write(path, json.loads(request)) if self.command == "POST" else read(path)
            if self.command == "GET" and answer.get("schema") in TEXTS:
                answer = answer | {"schema": TEXTS[answer["schema"]]}
            body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = answer

    def log_message(self, format: str, *args: Any) -> None:
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
