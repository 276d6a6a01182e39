"""A package index for Python and npm on loopback, with packages made here, and a company's proxy in front of it."""

import base64
import hashlib
import io
import json
import re
import tarfile
import threading
import urllib.request
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.rigs import TOOLS


class Server:
    """Answers each GET with `answer(request)`, which gives a status, a type and a body. Notes each path."""

    def __init__(self, answer=lambda request: (200, "text/plain", b"reached")):
        self.paths = paths = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                paths.append(self.path)
                status, kind, body = answer(self)
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

            def do_POST(self):
                """A model's request, or a tunnel to one, must not pass unnoticed."""
                paths.append(self.path)
                self.send_error(501)

            do_CONNECT = do_POST

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()


class Index(Server):
    def __init__(self):
        super().__init__(self._answer)
        self.token = None  # if set, nothing is served without it
        self._files = {file.name: file.read_bytes() for file in (TOOLS / "wheels").glob("*.whl")}
        self._npm = {}
        for name in ("greeter", "extra"):
            self.add_wheel(name, {f"{name}.py": "WORD = 'hello'\n"})
            self.add_npm(name, {"index.js": "exports.word = 'hello'\n"})

    def add_wheel(self, name, files):
        info, content = f"{name}-1.0.dist-info", io.BytesIO()
        files = files | {
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(content, "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)
        self._files[f"{name}-1.0-py3-none-any.whl"] = content.getvalue()

    def add_npm(self, name, files):
        manifest, content = {"name": name, "version": "1.0.0"}, io.BytesIO()
        with tarfile.open(fileobj=content, mode="w:gz") as archive:
            for path, text in (files | {"package.json": json.dumps(manifest)}).items():
                entry = tarfile.TarInfo(f"package/{path}")
                entry.size = len(text)
                archive.addfile(entry, io.BytesIO(text.encode()))
        self._files[f"{name}-1.0.0.tgz"] = data = content.getvalue()
        integrity = f"sha512-{base64.b64encode(hashlib.sha512(data).digest()).decode()}"
        self._npm[name] = manifest | {"dist": {"integrity": integrity, "shasum": hashlib.sha1(data).hexdigest()}}

    def _answer(self, request):
        given = request.headers.get("Authorization", "")
        basic = base64.b64decode(given[6:]).decode() if given.startswith("Basic ") else ""
        if self.token and self.token not in given + basic:
            return 401, "text/plain", b"Unauthorized"
        kind, *_, name = ["", *unquote(request.path).strip("/").split("/")][1:] * 2
        base = f"http://{request.headers['Host']}"
        if name in self._files:
            return 200, "application/octet-stream", self._files[name]
        if kind == "simple":
            own = [file for file in self._files if file.lower().startswith(re.sub("[-.]", "_", name) + "-")]
            hashes = {file: hashlib.sha256(self._files[file]).hexdigest() for file in own if file.endswith(".whl")}
            links = "".join(f'<a href="{base}/files/{file}#sha256={sha}">{file}</a>' for file, sha in hashes.items())
            return 200 if links else 404, "text/html", links.encode()
        if version := self._npm.get(name):
            version = version | {"dist": version["dist"] | {"tarball": f"{base}/npm/{name}/-/{name}-1.0.0.tgz"}}
            times = dict.fromkeys(("created", "modified", "1.0.0"), "2020-01-01T00:00:00.000Z")
            facts = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}, "time": times}
            return 200, "application/json", json.dumps(facts).encode()
        return 404, "application/json", b"{}"


def company_proxy(index, login):
    """The only way to the index under the name `index.test`."""

    def answer(request):
        if request.headers.get("Proxy-Authorization") != f"Basic {base64.b64encode(login.encode()).decode()}":
            return 407, "text/plain", b""
        inner = urllib.request.Request(
            request.path.replace("http://index.test", index.url), headers={"Host": "index.test"}
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(inner) as reply:
                return reply.status, reply.headers["Content-Type"], reply.read()
        except OSError:
            return 404, "text/plain", b""

    return Server(answer)
