"""The Hub on loopback. As the real one does, it redirects downloads to a second origin."""

import hashlib
import json
import re
import threading
from collections import ChainMap
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" * 6 + "abcd"


class MockHub:
    def __init__(self, files, repository="maker/Small-GGUF"):
        self.files, self.repository = files, repository
        self.others = {}  # the files of other repositories, by their names
        self.commit = COMMIT  # the newest, which has `files`
        self._earlier = {}  # the files of other commits
        self.ignores_range = self.gated = False
        self.refusal = None  # a status for every request for a file
        self.forbidden = set()  # paths that are listed and not sent
        self.statuses = []  # given to the next downloads, in place of their data
        self.corrupt_sends = 0  # of the second shard's last byte
        self.stall_after = None  # bytes
        self.sent = 0
        self.resolved = 0  # requests that the real Hub counts against a quota
        self.rate_limited = 0  # how many more of them get a 429
        self.valid_from = 0  # signed addresses from earlier requests than this have expired
        self.tokens = {"hub": set(), "cdn": set()}
        self.released = threading.Event()
        self._lock = threading.Lock()
        self._servers = {name: self._serve(name) for name in ("hub", "cdn")}
        self.url = self._url("hub")

    def push(self, changes):
        """Makes a new commit."""
        self._earlier[self.commit], self.files = self.files, self.files | changes
        self.commit = hashlib.sha256(self.commit.encode()).hexdigest()[:40]

    def _url(self, name):
        return f"http://127.0.0.1:{self._servers[name].server_port}"

    def _serve(self, name):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                hub.tokens[name].add(self.headers.get("Authorization"))
                with suppress(OSError):
                    (hub._answer_api if name == "hub" else hub._answer_download)(
                        self, unquote(urlsplit(self.path).path)
                    )

            def reply(self, status, body=b"", **headers):
                self.send_response(status)
                for key, value in {**headers, "Content_Length": len(body)}.items():
                    self.send_header(key.replace("_", "-"), str(value))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        return server

    def _entry(self, path, data):
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return {"type": "file", "path": path, "size": len(data), "oid": "0" * 40, "lfs": lfs}

    def _answer_api(self, handler, path):
        other = next((name for name in self.others if name in path), None)
        if self.repository not in path and not other:
            handler.reply(401, b"{}", X_Error_Code="RepoNotFound")
        elif "/tree/" in path:
            files = self.others[other] if other else self._earlier.get(path.rpartition("/")[2], self.files)
            handler.reply(200, json.dumps([self._entry(*item) for item in files.items()]).encode())
        elif path.startswith("/api/"):
            asked = path.rpartition("/")[2]
            commit = asked if asked in self._earlier else self.commit
            handler.reply(200, json.dumps({"id": self.repository, "sha": commit}).encode())
        elif self.refusal:
            handler.reply(self.refusal)
        elif "Range" not in handler.headers:  # as the real Hub does for its largest files
            handler.reply(400)
        elif self.gated:
            handler.reply(403, X_Error_Code="GatedRepo")
        elif self.rate_limited:
            self.rate_limited -= 1
            handler.reply(429, RateLimit='"resolvers";r=0;t=271')
        else:
            self.resolved += 1
            file = path.split(f"/resolve/{self.commit}/")[1]
            handler.reply(302, Location=f"{self._url('cdn')}/{file}?{self.resolved}")

    def _answer_download(self, handler, path):
        data = ChainMap(self.files, *self.others.values())[path[1:]]
        if path[1:] in self.forbidden:
            return handler.reply(403)
        if int(urlsplit(handler.path).query) < self.valid_from:
            return handler.reply(403)
        first, last = map(int, re.findall(r"\d+", handler.headers["Range"]))
        first, last = (0, len(data) - 1) if self.ignores_range else (first, min(last, len(data) - 1))
        body = data[first : last + 1]
        with self._lock:
            status = self.statuses.pop(0) if self.statuses else None
            stalls = self.stall_after is not None and self.sent >= self.stall_after
            self.sent += 0 if status or stalls else len(body)
            if self.corrupt_sends and "00002-of" in path and last == len(data) - 1:
                self.corrupt_sends -= 1
                body = body[:-1] + bytes([body[-1] ^ 1])
        if stalls:
            self.released.wait(120)
        elif status:
            handler.reply(status, Retry_After=0)
        elif self.ignores_range:
            handler.reply(200, body)
        else:
            handler.reply(206, body, Content_Range=f"bytes {first}-{last}/{len(data)}")

    def close(self):
        self.released.set()
        for server in self._servers.values():
            server.shutdown()
            server.server_close()
