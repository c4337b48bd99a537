"""Downloads, against a server on loopback that stands in for the publishers."""

import gzip
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save

from kdist.text.vectors import load, load_vectors

GZIPPED = gzip.compress(b"2 2\ncat 1 2\ndog 3 4\n", mtime=0)


class Publisher(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        body = self.server.files.get(self.path.partition("?")[0], b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", next(iter(re.findall("[0-9]{40}", self.path)), "1" * 40))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(empty_cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.files, server.requests = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(load, "_GLOVE_50_URL", f"{server.url}/glove.gz")
        monkeypatch.setattr(load, "_GLOVE_50_CHECKSUM", f"md5:{hashlib.md5(GZIPPED).hexdigest()}")
        load._load_glove.cache_clear()
        yield server
        load._load_glove.cache_clear()
        server.shutdown()


def run_with_hub(script, server, directory):
    """Run `script` in a new process, as the hub client reads its address on import."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(directory / "hub")}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)


def publish_model(server, commit, files):
    """Make `commit` the main branch of owner/model."""
    listing = {"id": "owner/model", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
    for suffix in "", "/revision/main", f"/revision/{commit}":
        server.files[f"/api/models/owner/model{suffix}"] = json.dumps(listing).encode()
    for name, content in files.items():
        server.files[f"/owner/model/resolve/{commit}/{name}"] = content


def test_a_table_is_downloaded_once(server):
    server.files["/glove.gz"] = GZIPPED
    for name in "glove.6B.50d", "glove.6b.50d":
        assert load_vectors(name)["dog"].tolist() == [3, 4]
        load._load_glove.cache_clear()
    assert server.requests == ["/glove.gz"]


@pytest.mark.parametrize("body", [GZIPPED[:-9], b"<html>Sign in</html>", b""])
def test_a_failed_download_says_how_to_pass_a_file_and_the_next_try_works(server, body):
    server.files["/glove.gz"] = body
    with pytest.raises(OSError, match=r"could not download .*glove\.gz.*--vectors FILE"):
        load_vectors("glove.6B.50d")
    server.files["/glove.gz"] = GZIPPED
    assert load_vectors("glove.6B.50d").words == ["cat", "dog"]


def test_tables_come_out_of_one_archive_on_the_hub(server, tmp_path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("glove.6B.100d.txt", "cat 1 2\n<unk> 0 1\n")
        archive.writestr("glove.6B.200d.txt", "dog 3 4 5\n")
    server.files["/stanfordnlp/glove/resolve/main/glove.6B.zip"] = buffer.getvalue()
    script = (
        "from kdist.text.vectors import load_vectors as load;"
        "print(load('glove.6B.100d').words, load('glove.6B.200d').words); load('glove.42B.300d')"
    )
    run = run_with_hub(script, server, tmp_path)
    assert run.stdout.decode().strip() == "['cat'] ['dog']"
    assert "could not download glove.42B.300d.zip" in run.stderr.decode()
    assert sum("6B.zip" in path for path in server.requests) == 2  # one HEAD, one GET


def assert_cached_output(script, server, directory, expected):
    """Run `script` twice. The second run must make no request."""
    for _ in range(2):
        server.requests.clear()
        run = run_with_hub(script, server, directory)
        assert run.stdout.decode().strip() == expected, run.stderr.decode()
    assert not server.requests


def test_two_revisions_are_cached_apart(server, tmp_path, empty_cache, describe_tokenizer):
    weights = save({"embeddings": np.eye(3, dtype=np.float32)})
    for commit, word in ("2" * 40, "cat"), ("3" * 40, "dog"):
        tokenizer = describe_tokenizer(["[UNK]", word, "##s"])
        publish_model(server, commit, {"model.safetensors": weights, "tokenizer.json": tokenizer})
    script = (
        "from kdist.text.vectors import load;"
        "load._MODELS['pinned'] = load.Model('owner/model', '2' * 40);"
        "models = [*map(load.load_vectors, ['pinned', 'owner/model'])];"
        "print([('cats' in model, 'dogs' in model) for model in models])"
    )
    assert_cached_output(script, server, tmp_path, "[(True, False), (False, True)]")
    assert len(list(empty_cache.rglob("pieces.npy"))) == 2


@pytest.mark.usefixtures("onnxruntime")
def test_external_data_is_downloaded(server, tmp_path, build_network, describe_tokenizer):
    table = np.arange(6, dtype=np.float32).reshape(3, 2)
    files = {
        "modules.json": b'[{"path": "0_Transformer"}]',
        "0_Transformer/tokenizer.json": describe_tokenizer(["[UNK]", "a", "cat"]),
        "0_Transformer/onnx/model.onnx": build_network(table, location="model.onnx_data"),
        "0_Transformer/onnx/model.onnx_data": table.tobytes(),
    }
    publish_model(server, "2" * 40, files)
    script = (
        "from kdist.text.vectors import load_vectors;"
        "print(next(load_vectors('owner/model-contextual')(['cat'])).points.tolist())"
    )
    assert_cached_output(script, server, tmp_path, "[[4.0, 5.0]]")
