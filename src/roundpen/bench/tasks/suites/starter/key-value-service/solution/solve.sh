#!/bin/bash
set -euo pipefail
echo 'exec python3 /app/store.py "$@"' >serve.sh
cat >store.py <<'PYTHON'
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Store(BaseHTTPRequestHandler):
    @property
    def file(self):
        return Path(sys.argv[2], "key-" + self.path.encode().hex())

    def answer(self, status, body=b""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def do_PUT(self):
        partial = self.file.with_name("partial")
        partial.write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
        partial.replace(self.file)
        self.answer(204)

    def do_GET(self):
        self.answer(200, self.file.read_bytes()) if self.file.exists() else self.answer(404)

    def do_DELETE(self):
        status = 204 if self.file.exists() else 404
        self.file.unlink(missing_ok=True)
        self.answer(status)


HTTPServer(("127.0.0.1", int(sys.argv[1])), Store).serve_forever()
PYTHON
