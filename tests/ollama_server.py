"""Runs the real Ollama on loopback, with its files in a temporary folder."""

import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import psutil

from llama_cpp_server import START_SECONDS, free_port, program, request, running


class Ollama:
    def __init__(self, url, environment):
        self.url = url
        self.environment = environment

    def create(self, name, modelfile):
        """Run `ollama create`, as a user does after an export."""
        argv = [program("ollama"), "create", name, "-f", str(modelfile)]
        result = subprocess.run(
            argv, env=self.environment, capture_output=True, text=True, timeout=START_SECONDS
        )
        assert result.returncode == 0, result.stderr

    def post(self, path, model, **body):
        body["options"] = {"num_thread": 1, **body.get("options", {})}
        return request(f"{self.url}{path}", {"model": model, "stream": False, **body})

    def prompt(self, model, messages, **body):
        """Return the text that Ollama renders for a conversation."""
        reply = self.post("/api/chat", model, messages=messages, _debug_render_only=True, **body)
        return reply["_debug_info"]["rendered_template"]


@contextmanager
def ollama_server():
    """Start `ollama serve` without its cloud features, and yield an `Ollama`."""
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as home:
        environment = {"PATH": os.environ["PATH"], "HOME": home, "OLLAMA_MODELS": f"{home}/models"}
        environment |= {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
        argv = [program("ollama"), "serve"]
        with running(argv, f"http://{address}/api/version", env=environment) as process:
            try:
                yield Ollama(f"http://{address}", environment)
            finally:
                for runner in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        runner.kill()
