"""Reading a Hub model's files at one commit, by HTTP range requests or by downloading them."""

import re
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from pretrainer.core.errors import Outage, PretrainerError, first_line
from pretrainer.core.hub import hub_error, request_model, retry_hub
from pretrainer.core.retries import http_status
from pretrainer.pickles.byte_sources import File, Source

READ_AHEAD = 2**16  # fetching this many extra bytes is cheaper than another request


class RemoteFile(Source):
    """A file on the Hub, read by range requests. The last few small blocks are cached."""

    remote = True

    def __init__(self, model: str, commit: str | None, name: str, size: int) -> None:
        self.model, self.commit, self.name, self.size = model, commit, name, size
        self._blocks: list[tuple[int, bytes]] = []

    def _request(self, start: int, stop: int) -> bytes:
        url = hub.hf_hub_url(self.model, self.name, revision=self.commit)
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options = {"headers": build_hf_headers() | headers, "follow_redirects": True, "timeout": 60}
        with hub.get_session().stream("GET", url, **options) as response:  # type: ignore[arg-type]
            hf_raise_for_status(response)
            if response.status_code != 206 and start:
                raise ValueError("the server does not serve parts of files")
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > stop - start:  # the server ignored the range
                    break
        if len(data) < stop - start:
            raise ConnectionError(f"only {len(data):,} of {stop - start:,} bytes arrived")
        return bytes(data[: stop - start])

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            return retry_hub(self.model, lambda: self._request(start, stop))
        except Exception as error:  # HTTP clients and the Hub raise many exception types
            if isinstance(error, Outage) or http_status(error) in (401, 403, 404):
                raise hub_error(self.model, error) from None
            raise PretrainerError(
                f"{self.model}/{self.name} could not be read from the Hub: {first_line(error)}. "
                "Try again, or download the model and name its folder."
            ) from None

    def _read(self, start: int, length: int) -> bytes:
        for first, block in self._blocks:
            if first <= start and start + length <= first + len(block):
                return block[start - first : start - first + length]
        block = self._fetch(start, min(self.size, start + max(length, READ_AHEAD)))
        if len(block) <= 2 * READ_AHEAD:
            self._blocks = [(start, block), *self._blocks[:3]]
        return block[:length]

    def download(self) -> File:
        """Download the file into the Hub client's cache, and return that copy."""
        fetch = partial(hub.hf_hub_download, self.model, self.name, revision=self.commit)
        try:
            return File(Path(str(retry_hub(self.model, fetch))))
        except Outage:
            raise
        except Exception as error:
            raise PretrainerError(
                f"{self.model}/{self.name} could not be downloaded: {first_line(error)}. "
                "Run the same command again."
            ) from None


def list_files(model: str) -> dict[str, RemoteFile]:
    """List a Hub model's files, pinned to one commit so that they cannot change between reads."""

    def list_at(repo: str, revision: str | None) -> dict[str, RemoteFile]:
        commit = revision
        if not re.fullmatch("[0-9a-f]{40}", revision or ""):
            commit = hub.model_info(repo, revision=revision, timeout=60).sha
        entries = hub.list_repo_tree(repo, recursive=True, revision=commit)
        files = (entry for entry in entries if isinstance(entry, hub.hf_api.RepoFile))
        return {file.path: RemoteFile(repo, commit, file.path, file.size) for file in files}

    return request_model(model, list_at)
