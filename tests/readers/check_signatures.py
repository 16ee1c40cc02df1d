"""Counts the HTTP requests whose AWS signature is the one that AWS's own client makes with the secret key.

The secret key is the first argument. The input is a JSON list with the text of each direction of each connection.
"""

import json
import re
import sys
from collections.abc import Iterator
from hashlib import sha256
from http.client import HTTPMessage, parse_headers
from io import BytesIO

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

AUTHORIZATION = r"AWS4-HMAC-SHA256 Credential=(.+)/\d{8}/(.+)/(.+)/aws4_request, ?SignedHeaders=(.+), ?Signature=(.+)"


def requests(text: str) -> Iterator[tuple[str, str, HTTPMessage, bytes]]:
    stream = BytesIO(text.encode())
    while (line := stream.readline()).endswith(b" HTTP/1.1\r\n"):
        method, target, _ = line.decode().split()
        headers = parse_headers(stream)
        yield method, target, headers, stream.read(int(headers.get("content-length", "0")))


def is_valid(method: str, target: str, headers: HTTPMessage, body: bytes) -> bool:
    parts = re.fullmatch(AUTHORIZATION, headers.get("authorization", ""))
    if not parts or headers.get("x-amz-content-sha256") != sha256(body).hexdigest():
        return False
    key, region, service, names, signature = parts.groups()
    signed = {name: headers[name] for name in names.split(";")}
    request = AWSRequest(method, f"http://{headers['host']}{target}", headers=signed, data=body)
    request.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials(key, sys.argv[1]), service, region)
    expected: str = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    return signature == expected


if __name__ == "__main__":
    print(sum(is_valid(*request) for text in json.load(sys.stdin) for request in requests(text)))
