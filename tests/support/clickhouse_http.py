"""As much of ClickHouse's HTTP interface as its driver needs, in front of the engine chDB.

Run it with a folder and a port. As on a server, a statement goes on after its client has gone.
"""

import json
import queue
import re
import sys
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import chdb

FOLDER, PORT = sys.argv[1], int(sys.argv[2])
unused = queue.SimpleQueue()


def query(text):
    sql, output = re.fullmatch(r"(.*?)(?:\s+FORMAT (\w+))?\s*", text, re.S).groups()
    try:
        session = unused.get_nowait()
    except queue.Empty:
        session = chdb.connect(FOLDER)
        session.query("SET mutations_sync = 2")
    try:
        return session.query(sql, output or "TSV").bytes()
    finally:
        unused.put(session)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        in_url = parse_qs(urlsplit(self.path).query).get("query", [])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        headers = {"X-ClickHouse-Query-Id": uuid.uuid4(), "X-ClickHouse-Summary": json.dumps({})}
        try:
            status, answer = 200, query("\n".join([*in_url, body]))
        except RuntimeError as error:
            status, answer = 500, str(error).encode()
            headers["X-ClickHouse-Exception-Code"] = re.search(r"\d+", str(error))[0]
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(answer)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST


ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
