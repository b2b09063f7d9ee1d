"""Cached and downloaded files are verified, and credentials are never stored."""

import os
import stat
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from pretrainer.core import retries
from pretrainer.core.errors import Outage, UserError
from pretrainer.core.secrets import without_secrets
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.media.index import media_index
from pretrainer.data.preprocess.prepare import prepare_corpus
from pretrainer.data.store import checksums
from pretrainer.tokenization.processor import Processor

from pictures import picture
from support import command, refused, succeed, train_args


@pytest.fixture
def server(corpus, monkeypatch):
    """A local server that answers with each status in `failures`, and then with the corpus."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def do_GET(self):
            server.logins.append(self.headers.get("Authorization"))
            self.send_response(server.failures.pop() if server.failures else 200)
            headers = {"ETag": "1", "Content-Length": len(server.body), "Content-Type": server.kind}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(server.body)

    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.kind, server.failures = corpus.read_bytes(), "text/plain", []
        server.url, server.logins = f"http://127.0.0.1:{server.server_port}/a.txt", []
        server.handle_error = lambda *args: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def fetched(url):
    return locate(Corpus(path=url), "data.train").files[0].path


def zero_the_middle(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 4)
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["tokens-00000.bin", "index.bin"])
@pytest.mark.parametrize("state", ["small", "large", "without a seal"])
def test_damaged_tokens_are_prepared_again(
    corpus, tokenizer, empty_cache, monkeypatch, name, state
):
    def tokens():
        corpus_files = locate(Corpus(path=str(corpus)), "data.train")
        corpus_files.holds_out = True
        store = prepare_corpus(corpus_files, Processor(tokenizer)).main.texts
        return [store[number].tolist() for number in range(len(store))]

    expected = tokens()
    if state == "large":
        monkeypatch.setattr(checksums, "ALWAYS_HASHED", 0)
        with monkeypatch.context() as untouched:
            untouched.delattr(checksums, "file_digest")  # a large entry is not hashed again
            assert tokens() == expected
    if state == "without a seal":
        next(empty_cache.glob("tokens/*/.seal")).unlink()
    zero_the_middle(next(empty_cache.glob(f"tokens/*/main/{name}")))
    assert tokens() == expected


def test_the_cache_is_private(corpus, empty_cache):
    succeed("prepare", f"data.train={corpus}", "tokenizer.vocab_size=300")
    assert {stat.S_IMODE(x.stat().st_mode) for x in empty_cache.iterdir()} == {0o700}


def test_a_replaced_image_is_noticed_though_its_size_and_time_are_the_same():
    def fingerprint(seed):
        picture(0, np.random.default_rng(seed))[0].save("a.bmp")
        os.utime("a.bmp", (0, 0))
        Path("list.tsv").write_text("a.bmp\n")
        corpora = (
            locate(Corpus(path=name), "data.train", "images") for name in ("a.bmp", "list.tsv")
        )
        return {media_index(x, "images").fingerprint for x in corpora}

    assert not fingerprint(0) & fingerprint(1)


@pytest.mark.integration
def test_an_outage_is_retried_and_is_not_the_users_mistake(server, empty_cache):
    server.failures = [503] * 9
    with pytest.raises(Outage):
        fetched(server.url)
    assert fetched(server.url).read_bytes() == server.body and not server.failures
    server.failures = [503] * 5
    assert fetched(server.url).read_bytes() == server.body  # the copy in the cache
    server.failures = [404] * 2
    with pytest.raises(UserError, match="404"):
        fetched(server.url)
    assert server.failures == [404]


@pytest.mark.integration
def test_a_damaged_download_is_fetched_again(server):
    zero_the_middle(fetched(server.url))
    assert fetched(server.url).read_bytes() == server.body


@pytest.mark.integration
def test_a_login_page_is_refused(server):
    server.kind, server.body = "text/html", b"<div>Sign in</div>"
    with pytest.raises(UserError, match="answers with a web page"):
        fetched(server.url)


@pytest.mark.integration
def test_no_credential_is_stored_or_shown(server, empty_cache):
    url = server.url.replace("//", "//me:SECRET@") + "?X-Amz-Signature=SECRET"
    args = ["train.steps=4", "model.embedding_norm=true", "log.tensorboard=true"]
    first = command(*train_args(url, "run", *args, "train.stop_at=2"), "--json")
    assert server.logins[0] == "Basic bWU6U0VDUkVU"
    assert "Give the whole URL again" in refused("train", "run/config.yaml")
    last = command("train", "run/config.yaml", f"data.train={url}2", "--json")
    assert (first.status, last.status) == (0, 0) and "SECRET" not in f"{first}{last}"
    assert [x for x in Path().rglob("*") if x.is_file() and b"SECRET" in x.read_bytes()] == []
    assert os.getcwd() not in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "cannot fetch https://a.example/x?sv=1&sig=SECRET: 403",
        "s3://KEY:SEC/SECRET@bucket/x",
        "https://SECRET@a.example/x",
        "for url: /x?access_token=SECRET",
    ],
)
def test_each_form_of_a_credential_is_redacted(text):
    assert "SECRET" not in without_secrets(text) and "/x" in without_secrets(text)
