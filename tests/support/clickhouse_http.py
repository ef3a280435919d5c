"""As much of ClickHouse's HTTP interface as its driver needs, in front of the engine chDB.

Run it with a folder and a port. As on a server, a statement goes on after its client has gone.
The file `fault` beside the folder, such as with `refuse INSERT`, plants a fault in one statement.
"""

import json
import queue
import re
import sys
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import chdb

FOLDER, PORT = sys.argv[1], int(sys.argv[2])
FAULT = Path(FOLDER).with_name("fault")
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


def fault_in(sql):
    fault, _, words = FAULT.read_text().partition(" ") if FAULT.exists() else ("", "", "")
    if fault and re.search(words, sql):
        FAULT.unlink()
        return fault
    return None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        in_url = parse_qs(urlsplit(self.path).query).get("query", [])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        headers = {"X-ClickHouse-Query-Id": uuid.uuid4(), "X-ClickHouse-Summary": json.dumps({})}
        sql = "\n".join([*in_url, body])
        fault = fault_in(sql)
        try:
            if fault == "refuse":
                raise RuntimeError("Code: 202. (TOO_MANY_SIMULTANEOUS_QUERIES)")
            status, answer = 200, query(sql)
        except RuntimeError as error:
            status, answer = 500, str(error).encode()
            headers["X-ClickHouse-Exception-Code"] = re.search(r"\d+", str(error))[0]
        if fault == "hang_up":
            self.close_connection = True
            return
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(answer)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST


ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
