"""A stand-in for Alibaba Cloud's OSS, written from its documentation: oss.py PORT SECRET [versioned].

It has the bucket `lake` in the region `cn-test`, for the key `tester` with the session token `SECRET-token`. The files
are kept in `data/lake`. Signatures are checked by signing each request again with Alibaba's own client.
"""

import hashlib
import sys
import threading
import uuid
from datetime import datetime, timezone
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from alibabacloud_oss_v2.signer.v4 import SignerV4
from alibabacloud_oss_v2.types import Credentials, HttpRequest, SigningContext

PORT, SECRET, IS_VERSIONED = int(sys.argv[1]), sys.argv[2], sys.argv[3:] == ["versioned"]
BUCKET = Path("data/lake")
# This is far below the real size, so that listings have several pages.
PAGE_SIZE = 20
MIN_PART_BYTES = 100 * 1024
LOCK = threading.Lock()
UPLOADS: dict[str, dict[int, bytes]] = {}

Answer = tuple[int, dict[str, str], bytes]


def elements(**children: object) -> str:
    return "".join(f"<{name}>{escape(str(text))}</{name}>" for name, text in children.items())


def document(root: str, content: str, status: int = 200) -> Answer:
    xml = f'<?xml version="1.0" encoding="UTF-8"?>\n<{root}>\n{content}\n</{root}>\n'
    return status, {"Content-Type": "application/xml"}, xml.encode()


def refusal(status: int, code: str, **details: object) -> Answer:
    return document("Error", elements(Code=code, Message="The stand-in refuses this.", **details), status)


def entity_tag(content: bytes) -> str:
    return f'"{hashlib.md5(content).hexdigest().upper()}"'


def file_tag(file: Path) -> str:
    return entity_tag(str(file.stat().st_mtime_ns).encode())


def list_files(query: dict[str, str]) -> Answer:
    prefix, entries = query.get("prefix", ""), {}
    for file in (BUCKET / prefix.rpartition("/")[0]).rglob("*"):
        key = str(file.relative_to(BUCKET))
        if not file.is_file() or not key.startswith(prefix):
            continue
        if query.get("delimiter") == "/" and "/" in key[len(prefix) :]:
            folder = key[: key.index("/", len(prefix)) + 1]
            entries[folder] = f"<CommonPrefixes>{elements(Prefix=folder)}</CommonPrefixes>"
        else:
            modified = datetime.fromtimestamp(file.stat().st_mtime, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.000Z")
            about = elements(Key=key, LastModified=modified, ETag=file_tag(file), Size=file.stat().st_size)
            entries[key] = f"<Contents>{about}</Contents>"
    keys = sorted(key for key in entries if key > query.get("continuation-token", ""))
    page, is_truncated = keys[:PAGE_SIZE], len(keys) > PAGE_SIZE
    content = elements(Name="lake", Prefix=prefix, IsTruncated=str(is_truncated).lower(), KeyCount=len(page))
    content += elements(NextContinuationToken=page[-1]) if is_truncated else ""
    return document("ListBucketResult", content + "".join(sorted(entries[key] for key in page)))


def store(file: Path, content: bytes) -> str:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return file_tag(file)


def multipart(method: str, file: Path, query: dict[str, str], body: bytes) -> Answer:
    if "uploads" in query:
        upload = uuid.uuid4().hex
        UPLOADS[upload] = {}
        return document("InitiateMultipartUploadResult", elements(Bucket="lake", UploadId=upload))
    if query["uploadId"] not in UPLOADS:
        return refusal(404, "NoSuchUpload")
    if method == "PUT":
        UPLOADS[query["uploadId"]][int(query["partNumber"])] = body
        return 200, {"ETag": entity_tag(body)}, b""
    parts = UPLOADS.pop(query["uploadId"])
    if method == "DELETE":
        return 204, {}, b""
    listed = [(int(part.findtext("PartNumber", "")), part.findtext("ETag")) for part in ElementTree.fromstring(body)]
    if any(entity_tag(parts[number]) != tag for number, tag in listed):
        return refusal(400, "InvalidPart")
    if any(len(parts[number]) < MIN_PART_BYTES for number, _ in listed[:-1]):
        return refusal(400, "EntityTooSmall")
    tag = store(file, b"".join(parts[number] for number, _ in listed))
    return document("CompleteMultipartUploadResult", elements(ETag=tag))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def is_signed(self, key: str, query: dict[str, str]) -> bool:
        escaped = "&".join(f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in query.items())
        request = HttpRequest(self.command, f"http://127.0.0.1/?{escaped}", headers=dict(self.headers.items()))
        time = datetime.strptime(self.headers.get("x-oss-date", "19700101T000000Z"), "%Y%m%dT%H%M%S%z")
        credentials = Credentials("tester", SECRET, f"{SECRET}-token")
        context = SigningContext("oss", "cn-test", "lake", key, request, credentials, signing_time=time)
        SignerV4().sign(context)
        return bool(request.headers["Authorization"] == self.headers["Authorization"])

    def read(self, file: Path) -> Answer:
        if not file.is_file():
            return refusal(404, "NoSuchKey")
        content = file.read_bytes()
        headers = {"ETag": file_tag(file), "Last-Modified": formatdate(file.stat().st_mtime, usegmt=True)}
        if "Range" not in self.headers:
            return 200, headers, content
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if last >= len(content) and self.headers["x-oss-range-behavior"] != "standard":
            return 200, headers, content
        if first >= len(content):
            return refusal(416, "InvalidRange")
        last = min(last, len(content) - 1)
        return 206, {**headers, "Content-Range": f"bytes {first}-{last}/{len(content)}"}, content[first : last + 1]

    def carry_out(self, body: bytes) -> Answer:
        url = urlsplit(self.path)
        bucket, _, key = unquote(url.path).removeprefix("/").partition("/")
        query, file = dict(parse_qsl(url.query, keep_blank_values=True)), BUCKET / key
        if bucket != "lake":
            return refusal(404, "NoSuchBucket")
        if not self.is_signed(key, query):
            return refusal(403, "SignatureDoesNotMatch", CanonicalRequest=self.headers["x-oss-security-token"])
        if self.command == "GET" and query.get("list-type") == "2":
            return list_files(query)
        if "uploads" in query or "uploadId" in query:
            return multipart(self.command, file, query, body)
        if self.command in ("GET", "HEAD"):
            return self.read(file)
        if self.command == "DELETE":
            file.unlink(missing_ok=True)
            return 204, {}, b""
        if self.command != "PUT" or "If-None-Match" in self.headers or "If-Match" in self.headers:
            return refusal(400, "NotImplemented")
        if self.headers["x-oss-forbid-overwrite"] == "true" and file.is_file() and not IS_VERSIONED:
            return refusal(409, "FileAlreadyExists")
        return 200, {"ETag": store(file, body)}, b""

    def answer(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        # The client was killed while it sent the request.
        if len(body) < length:
            return
        with LOCK:
            status, headers, content = self.carry_out(body)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
