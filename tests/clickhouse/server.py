"""ClickHouse's own engine, chDB, behind an imitation of its HTTP interface.

Usage: server.py FOLDER PORT USER:PASSWORD. It prints its port, and ends when its input does.
"""

import base64
import os
import struct
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import lz4.block
from chdb.session import Session

FOLDER, PORT, LOGIN = sys.argv[1:]
SESSION = Session(FOLDER)
ONE_AT_A_TIME = threading.Lock()


def unpack(body: bytes) -> bytes:
    """Reads ClickHouse's compressed frames. Only the tests on a real server check their checksums."""
    frames, start = [], 0
    while start < len(body):
        method, size, plain_size = struct.unpack_from("<BII", body, start + 16)
        if method != 0x82:
            raise ValueError("Code: 89. DB::Exception: Unknown compression method")
        frames.append(lz4.block.decompress(body[start + 25 : start + 16 + size], plain_size))
        start += 16 + size
    return b"".join(frames)


def insert(statement: str, rows: bytes) -> None:
    """Through a file, because a streamed insert does not report all of the engine's errors."""
    head, form = statement.rsplit(" FORMAT ", 1)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(rows)
        SESSION.query(f"{head} FROM INFILE '{file.name}' FORMAT {form}")


def insert_stream(statement: str, pieces: Iterator[bytes]) -> None:
    """For the pipe that the benchmark compares with."""
    head, form = statement.rsplit(" FORMAT ", 1)
    with SESSION.send_insert(head, form) as inserter:
        for piece in pieces:
            inserter.append(piece)
        inserter.finish()


def run(parameters: dict[str, str], pieces: Iterator[bytes]) -> bytes:
    if "query" in parameters:
        with ONE_AT_A_TIME:
            insert_stream(parameters["query"], pieces)
        return b""
    parameters.pop("wait_end_of_query", None)
    text, rows = b"".join(pieces), None
    if parameters.pop("decompress", "0") == "1":
        text, rows = unpack(text).split(b"\n", 1)
    with ONE_AT_A_TIME:
        for name, value in parameters.items():
            SESSION.query(f"SET {name} = {value}")
        if rows is not None:
            insert(text.decode(), rows)
            return b""
        query, *form = text.decode().rsplit(" FORMAT ", 1)
        return bytes(SESSION.query(query, form[0] if form else "TabSeparated").bytes())


class Requests(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read(self, size: int) -> bytes:
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionError("the request is cut off")
        return data

    def pieces(self) -> Iterator[bytes]:
        if self.headers["Transfer-Encoding"] != "chunked":
            yield self.read(int(self.headers["Content-Length"] or 0))
            return
        while piece := self.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            yield piece

    def do_POST(self) -> None:
        status, pieces = 200, self.pieces()
        try:
            if self.headers["Authorization"] == "Basic " + base64.b64encode(LOGIN.encode()).decode():
                reply = run(dict(parse_qsl(urlsplit(self.path).query)), pieces)
            else:
                status, reply = 403, b"Code: 516. DB::Exception: Authentication failed."
        except ConnectionError:
            self.close_connection = True
            return
        except Exception as error:
            status, reply = 500, str(error)[max(0, str(error).find("Code: ")) :].encode()
        for _ in pieces:
            pass
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


server = ThreadingHTTPServer(("127.0.0.1", int(PORT)), Requests)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()
os._exit(0)
