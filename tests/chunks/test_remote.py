"""URLs, on an HTTP server and an S3 server that these tests start on loopback."""

import os
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pytest
from chunks.support import exact, ids, read, rows, write, write_records
from moto.server import ThreadedMotoServer

import shmloader as sl
from shmloader.chunks import ChunkSet, write_chunks
from shmloader.errors import ChunkError, ConfigError


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        path = Path(self.translate_path(self.path))
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.server.failing:
            return self.send_error(503)
        if not (wanted and path.is_file() and self.server.ranges):
            return super().do_GET()
        body = path.read_bytes()[int(wanted[1]) : int(wanted[2]) + 1]
        self.server.sent += len(body)
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.sent, server.ranges, server.failing = 0, True, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        filesystem = fsspec.filesystem("s3", skip_instance_cache=True)
        filesystem.mkdir("bucket")
        yield filesystem
        filesystem.clear_instance_cache()
    server.stop()


def test_http_files_folders_and_globs(web, tmp_path):
    paths = write_chunks(rows(100), tmp_path / "set", file_bytes=1000)
    write_records(tmp_path / "set/more/other.msgpack", [{"id": 100}])
    (tmp_path / "set/README.md").write_text("hello")
    assert exact(read(f"{web.url}/set/{paths[0].name}?token=1")) == exact(read(paths[0]))
    assert ids(f"{web.url}/set/") == ids(f"{web.url}/set") == list(range(101))
    assert ids(f"{web.url}/set/*.msgpack") == list(range(100))
    assert ChunkSet(f"{web.url}/set/").fingerprint() == ChunkSet(tmp_path / "set").fingerprint()


def test_only_the_wanted_ranges_are_fetched(web, tmp_path):
    path = write(tmp_path / "a", ({"id": i, "x": np.ones(1000)} for i in range(500)))
    chunks = ChunkSet(f"{web.url}/a")
    assert web.sent < 10000
    assert chunks.read(2, leave_large=True).count == chunks.counts[2]
    assert 1 << 20 < web.sent < 1.1 * (1 << 20)
    web.sent = 0
    assert ids(f"{web.url}/a", fields=["id"]) == list(range(500))
    assert web.sent < path.stat().st_size / 100


def test_a_server_without_ranges_gives_right_data_and_a_warning(web, tmp_path, caplog):
    write(tmp_path / "a", rows(1000), chunk_bytes=4000)
    web.ranges = False
    assert ids(f"{web.url}/a") == list(range(1000))
    assert "ignores range requests" in caplog.text


def test_http_failures_name_the_url(web, tmp_path):
    with pytest.raises(ChunkError, match=f"{web.url}/gone.*404"):
        ChunkSet(f"{web.url}/gone")
    path = write(tmp_path / "a", rows(1000))
    chunks = ChunkSet(f"{web.url}/a")
    os.truncate(path, 100)
    with pytest.raises(ChunkError, match=f"{web.url}/a at offset 100: .*cut"):
        chunks.read(0)
    web.failing = True
    with pytest.raises(ChunkError, match=f"{web.url}/a at offset 19.*503"):
        chunks.read(0)


def test_s3_folders_globs_and_missing_members(s3, tmp_path):
    paths = write_chunks(rows(100), tmp_path, file_bytes=1000)
    (tmp_path / "README.md").write_text("hello")
    s3.put(f"{tmp_path}/", "bucket/set/", recursive=True)
    assert ids("s3://bucket/set") == ids("s3://bucket/set/*.msgpack") == list(range(100))
    s3.rm(f"bucket/set/{paths[1].name}")
    with pytest.raises(ChunkError, match=f"{paths[1].name} is missing"):
        ChunkSet("s3://bucket/set/")
    with pytest.raises(ChunkError, match="does not exist"):
        ChunkSet("s3://bucket/gone")


def test_workers_read_urls(web, s3, tmp_path):
    s3.put(str(write(tmp_path / "a", rows(50, 0), chunk_bytes=200)), "bucket/a")
    write_records(tmp_path / "b", [{"id": i, "x": 0} for i in range(50, 100)])
    source = sl.from_chunks(["s3://bucket/a", f"{web.url}/b"], fields=["id"])
    with sl.Loader(source, batch_size=8, shuffle=True, num_workers=2) as loader:
        assert sorted(np.concatenate([batch["id"] for batch in loader])) == list(range(100))


def test_a_folder_in_an_archive(tmp_path):
    write_chunks(rows(50), tmp_path / "set", file_bytes=500)
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path, "set")
    assert ids(f"zip://set::file://{archive}") == list(range(50))


def test_an_unknown_protocol_names_the_extra():
    with pytest.raises(ConfigError, match=r"shmloader\[remote\]"):
        ChunkSet("nosuchprotocol://data")
