import hashlib
import json
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch

from support import COMMAND

COMMIT = "c0" * 20


@pytest.fixture
def sharded():
    """A folder of two pickled shards, with their index."""
    folder = Path("source")
    folder.mkdir()
    homes = {f"w{n}": f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)}
    for key, name in homes.items():
        torch.save({key: torch.full((3,), float(key[1]))}, folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "README.md").write_text("Cases\n")
    return folder


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def _send(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            self.wfile.write(body)

    def do_GET(self):
        folder, path = self.server.folder, unquote(urlsplit(self.path).path)
        files = {x.relative_to(folder).as_posix(): x for x in folder.rglob("*") if x.is_file()}
        if path.startswith("/api/models/acme/model/tree/"):
            tree = [
                {"type": "file", "path": name, "size": x.stat().st_size, "oid": "0" * 40}
                for name, x in files.items()
            ]
            return self._send(200, json.dumps(tree).encode())
        if path.startswith("/api/models/acme/model"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "acme/model", "sha": COMMIT, "siblings": siblings}
            return self._send(200, json.dumps(info).encode())
        name = re.sub(r"^/acme/model/resolve/\w+/", "", path)
        if name not in files:
            return self._send(404, b"{}", X_Error_Code="RepoNotFound")
        body, wanted = files[name].read_bytes(), re.findall(r"\d+", self.headers.get("Range", ""))
        headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X_Repo_Commit": COMMIT}
        if len(wanted) == 2 and self.server.serves_ranges:
            return self._send(206, body[int(wanted[0]) : int(wanted[1]) + 1], **headers)
        return self._send(200, body, **headers)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    """A stand-in Hub on loopback, whose one model, acme/model, is the folder `source`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.folder, server.sent, server.serves_ranges = tmp_path / "source", 0, True
    server.handle_error = lambda *args: None  # a client may hang up early
    environment = {x: value for x, value in os.environ.items() if not x.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hub-home"),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
    }

    def run(*words, status=0):
        line = [*COMMAND, *map(str, words), "--json"]
        done = subprocess.run(line, env=environment, capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return json.loads(done.stdout)

    server.run = run
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
