"""with_dns.py SOCKET PORT COMMAND...: runs a command where `_mongodb._tcp.cluster.inlet.test` leads to a server.

It must start in new user, network and mount namespaces, so that its name server and its resolv.conf are its own.
There PORT on loopback leads to the Unix SOCKET, since the server itself is outside.
"""

import fcntl
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable

ADDRESS, TEXT, SERVICE = 1, 16, 33
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def counted(*texts: bytes) -> bytes:
    return b"".join(bytes([len(text)]) + text for text in texts)


def answer_names(server: socket.socket, port: int) -> None:
    records = {
        ADDRESS: socket.inet_aton("127.0.0.1"),
        TEXT: counted(b"replicaSet=rs0"),
        SERVICE: struct.pack("!HHH", 0, 0, port) + counted(b"db", b"inlet", b"test", b""),
    }
    while True:
        query, client = server.recvfrom(4096)
        end = query.index(0, 12) + 5
        kind = int.from_bytes(query[end - 4 : end - 2], "big")
        data = records.get(kind, b"")
        record = struct.pack("!HHHIH", 0xC00C, kind, 1, 60, len(data)) + data if data else b""
        server.sendto(query[:2] + struct.pack("!5H", 0x8180, 1, bool(data), 0, 0) + query[12:end] + record, client)


def pump(source: socket.socket, target: socket.socket) -> None:
    while data := source.recv(1 << 16):
        target.sendall(data)


def forward(listener: socket.socket, path: str) -> None:
    while True:
        inside, outside = listener.accept()[0], socket.socket(socket.AF_UNIX)
        outside.connect(path)
        in_background(pump, inside, outside)
        in_background(pump, outside, inside)


def in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def main() -> None:
    path, port, command = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
    names = socket.socket(type=socket.SOCK_DGRAM)
    fcntl.ioctl(names, SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP))
    names.bind(("127.0.0.1", 53))
    in_background(answer_names, names, port)
    in_background(forward, socket.create_server(("127.0.0.1", port)), path)
    with tempfile.NamedTemporaryFile("w") as resolver:
        print("nameserver 127.0.0.1", file=resolver, flush=True)
        subprocess.run(["mount", "--bind", resolver.name, "/etc/resolv.conf"], check=True)
        sys.exit(subprocess.run(command).returncode)


if __name__ == "__main__":
    main()
