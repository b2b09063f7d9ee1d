"""Runs the real llama.cpp programs on a GGUF file, with the server on loopback."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

from support import unavailable

START_SECONDS = 120
# A proxy from the environment must not get requests for loopback.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    """Return the path of a program of llama.cpp or Ollama. Without it, skip the test."""
    if not (path := shutil.which(name)):
        unavailable(f"needs {name} on the PATH; conda-forge has llama.cpp and ollama")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def request(url, body=None):
    """Get a URL, or post `body` to it, and return the JSON reply."""
    data = None if body is None else json.dumps(body).encode()
    message = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with _OPENER.open(message, timeout=START_SECONDS) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        error.add_note(error.read().decode(errors="replace"))
        raise


@contextmanager
def running(argv, health_url, **options):
    """Start a server, wait until `health_url` answers, and kill the server afterwards."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, argv)), stdout=log, stderr=log, **options)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(health_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    ending = log.read().decode(errors="replace")[-3000:]
                    raise AssertionError(f"{argv[0]} did not start:\n{ending}")
                time.sleep(0.02)
            yield process
        finally:
            process.kill()
            process.wait()


def _answers(url):
    try:
        request(url)
    except OSError:
        return False
    return True


class LlamaServer:
    def __init__(self, url):
        self.url = url

    def post(self, path, **body):
        return request(f"{self.url}{path}", body)

    def tokenize(self, text, add_special=False, parse_special=False):
        options = {"add_special": add_special, "parse_special": parse_special}
        return self.post("/tokenize", content=text, **options)["tokens"]


@contextmanager
def llama_server(gguf, *options):
    """Serve a GGUF file with an unmodified `llama-server`, and yield a `LlamaServer`."""
    port = free_port()
    argv = [program("llama-server"), "--model", gguf, "--host", "127.0.0.1", "--port", port]
    argv += ["--offline", "--threads", 1, "--parallel", 1, "--no-warmup", *options]
    with running(argv, f"http://127.0.0.1:{port}/health"):
        yield LlamaServer(f"http://127.0.0.1:{port}")
