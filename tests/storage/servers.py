"""An S3 server and a web server on the loopback address."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time


@contextlib.contextmanager
def s3_server():
    """Yields the variables that point a client at it, and keep that client from looking anywhere else."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not _answers(port):
                time.sleep(0.1)
            yield client_variables(port)
        finally:
            server.kill()


def client_variables(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def _answers(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class _Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self._answer(with_body=False)

    def do_GET(self):
        self._answer(with_body=True)

    def _answer(self, with_body):
        server, path = self.server, self.translate_path(self.path)
        if not server.admits(self):
            return self.send_error(server.refusal)
        if not os.path.isfile(path):
            return super().do_GET() if with_body else super().do_HEAD()
        with open(path, "rb") as file:
            whole = file.read()
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if server.has_ranges else None
        body = whole[int(asked[1]) : int(asked[2]) + 1] if asked else whole
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(len(body)))
        if server.has_etags:
            self.send_header("ETag", hashlib.md5(whole).hexdigest())
        self.end_headers()
        if with_body:
            server.sent += len(body)
            with contextlib.suppress(OSError):
                self.wfile.write(server.meddle(body))
        return None


class HubHandler(_Handler):
    """The Hugging Face Hub, with the folder as every repository."""

    def translate_path(self, path):
        return super().translate_path(path.partition("/resolve/main")[2])

    def do_GET(self):
        if not self.path.startswith("/api/"):
            return super().do_GET()
        files = [
            {"type": "file", "path": entry.name, "size": entry.stat().st_size, "oid": "0" * 40}
            for entry in os.scandir(self.directory)
        ]
        is_listing = "/tree/" in self.path or "/paths-info/" in self.path
        body = json.dumps(files if is_listing else {"id": "lab/model"}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


@contextlib.contextmanager
def web_server(folder, handler=_Handler):
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *given: handler(*given, directory=folder)
    )
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.sent, server.has_ranges, server.admits, server.meddle = 0, True, lambda _: True, lambda body: body
    server.refusal, server.has_etags = 403, True
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
