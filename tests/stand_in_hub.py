"""A stand-in for the Hugging Face Hub, on loopback."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20
# Runs the command without waiting between retries. It needs a new process, because the Hub client
# reads HF_ENDPOINT when it is imported.
RUN_COMMAND = """from pretrainer.cli.main import main
from pretrainer.core import retries
retries.FIRST_WAIT_SECONDS = 0
raise SystemExit(main())"""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def _send(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body)
            self.wfile.write(body)

    def do_GET(self):
        folder, path = self.server.folder, unquote(urlsplit(self.path).path)
        if self.server.refusal:
            return self._send(self.server.refusal[0], b"{}", X_Error_Code=self.server.refusal[1])
        files = {x.relative_to(folder).as_posix(): x for x in folder.rglob("*") if x.is_file()}
        if path.startswith("/api/models/acme/model/tree/"):
            if self.server.head != COMMIT and self.server.head in path:
                return self._send(404, b"{}")
            tree = [
                {"type": "file", "path": name, "size": x.stat().st_size, "oid": "0" * 40}
                for name, x in files.items()
            ]
            return self._send(200, json.dumps(tree).encode())
        if path.startswith("/api/models/acme/model"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "acme/model", "sha": self.server.head, "siblings": siblings}
            info["private"] = self.server.private
            return self._send(200, json.dumps(info).encode())
        name = re.sub(r"^/acme/model/resolve/\w+/", "", path)
        if name not in files:
            return self._send(404, b"{}", X_Error_Code="RepoNotFound")
        body = files[name].read_bytes()
        byte_range = re.findall(r"\d+", self.headers.get("Range", ""))
        headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X_Repo_Commit": COMMIT}
        if len(byte_range) == 2 and self.server.serves_ranges:
            return self._send(206, body[int(byte_range[0]) : int(byte_range[1]) + 1], **headers)
        return self._send(200, body, **headers)

    do_HEAD = do_GET

    def _commit(self, lines, proposed):
        values = {
            key: [x["value"] for x in lines if x["key"] == key] for key in ("file", "deletedFile")
        }
        added = {x["path"]: base64.b64decode(x["content"]) for x in values["file"]}
        removed = [x["path"] for x in values["deletedFile"]]
        self.server.commits.append({"added": added, "removed": removed, "proposed": proposed})
        if not proposed:
            for name in removed:
                (self.server.folder / name).unlink()
            for name, content in added.items():
                (self.server.folder / name).write_bytes(content)
        url = f"{self.server.url}/acme/model"
        answer = {"commitUrl": f"{url}/commit/{COMMIT}", "commitOid": COMMIT}
        return answer | ({"pullRequestUrl": f"{url}/discussions/1"} if proposed else {})

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if server.refusal:
            return self._send(server.refusal[0], b"{}")
        answer = {"url": f"{server.url}/acme/model"}
        if self.path == "/api/repos/create" and not server.folder.exists():
            request = json.loads(body)
            server.folder.mkdir()
            server.private = bool(request.get("private") or request.get("visibility") == "private")
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": x["path"], **modes} for x in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            answer = self._commit(
                list(map(json.loads, body.splitlines())), "create_pr" in self.path
            )
        return self._send(200, json.dumps(answer).encode())


def serve(tmp_path):
    """Serve a stand-in Hub on loopback. Its one model, acme/model, is the folder `source`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.folder, server.sent, server.serves_ranges = tmp_path / "source", 0, True
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.private, server.refusal, server.commits = False, None, []
    server.head = COMMIT  # the commit that the API reports, even if the files are from another
    server.handle_error = lambda *args: None  # a client may hang up early
    environment = {x: value for x, value in os.environ.items() if not x.startswith("HF_")} | {
        "HF_ENDPOINT": server.url,
        "HF_TOKEN": "hf_stand_in",
        "HF_HOME": str(tmp_path / "hub-home"),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
    }

    def run(*arguments, status=0):
        line = [sys.executable, "-c", RUN_COMMAND, *map(str, arguments), "--json"]
        done = subprocess.run(line, env=environment, capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        server.stderr = done.stderr
        return json.loads(done.stdout)

    server.run, server.environment = run, environment
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
