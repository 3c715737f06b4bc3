"""HTTP as servers really speak it, seen through `load_dataset` and the fetching of media."""

import gzip
import io
import json
import logging
import re
import signal
import subprocess
import sys
import time
import traceback
import zipfile
import zlib
from email.utils import formatdate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trustme

from parmap import DataFileError, load_dataset
from parmap.files.fetch import fetch_many, has_version
from parmap.files.patterns import Finder
from parmap.files.urls import public_name, redact, without_signature
from tests.http_server import serve

ROWS = [{"n": n, "text": f"row {n}"} for n in range(3000)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
ANN = "Basic YW5uOnB3"
SECRET = "hunter2"


@pytest.fixture
def server(tmp_path):
    (tmp_path / "data").write_bytes(LINES)
    with serve(tmp_path) as server:
        yield server


def load(url, format="json", **keywords):
    return load_dataset(format, data_files=url, split="train", **keywords)


def zipped(data):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr("rows.jsonl", data)
    return sink.getvalue()


@pytest.mark.parametrize(("header", "wait"), [("120", 120), (600, 600), (-600, 0.05), ("soon", 0.05)])
def test_retry_after_is_waited_for_in_full_as_seconds_or_a_date(server, waits, header, wait):
    server.set(headers={"Retry-After": header if isinstance(header, str) else formatdate(time.time() + header)})
    server.fail(status=429)
    assert fetch_many([server.url("data")]) == [LINES]
    assert waits == [pytest.approx(wait, rel=0.26)]


def test_a_wait_of_hours_is_refused_at_once(server, waits):
    server.set(headers={"Retry-After": "86400"})
    server.fail()
    with pytest.raises(DataFileError, match=r"503.*over an hour"):
        load(server.url("data"))
    assert not waits


ENCODERS = [
    ("gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("br", lambda data: pa.compress(data, "brotli", asbytes=True)),
    ("zstd", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ("Deflate, x-gzip", lambda data: gzip.compress(zlib.compress(data))),
    ("gzip", bytes),
    ("UTF-8", bytes),
]


def test_content_encoding_is_undone_for_media_and_each_kind_of_data_file(server, tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), sink := io.BytesIO())
    for coding, encode in ENCODERS:
        for name, data in {"data": LINES, "a.zip": zipped(LINES), "a.parquet": sink.getvalue()}.items():
            (tmp_path / name).write_bytes(encode(data))
        server.set(headers={"Content-Encoding": coding})
        server.drop(after=500)
        assert fetch_many([server.url("data")]) == [LINES]
        server.drop(after=500)
        assert list(load(server.url("data"), streaming=True)) == ROWS
        assert load(server.url("a.zip")).to_list() == load(server.url("a.parquet"), "parquet").to_list() == ROWS


@pytest.mark.parametrize("settings", [{"compress": "all"}, {"compress": "all", "ignore_range": True}, {"compress": 1}])
def test_a_server_may_compress_on_the_way_though_it_was_asked_not_to(server, tmp_path, settings):
    (tmp_path / "small").write_bytes(b'{"n": 1}\n')
    server.set(**settings)
    assert load(server.url("data")).to_list() == ROWS
    assert load(server.url("small")).to_list() == [{"n": 1}]
    server.drop(after=500)
    assert fetch_many([server.url("data")]) == [LINES]


def test_netrc_gives_a_host_its_own_password_only(server, tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(netrc := tmp_path / "netrc"))
    server.set(authorization=ANN)
    netrc.write_text("machine other.invalid login ann password pw\ndefault login ann password pw\n")
    with pytest.raises(PermissionError, match=r"\.netrc"):
        load(server.url("data"))
    monkeypatch.setenv("NETRC", str(netrc := tmp_path / "right"))
    netrc.write_text("machine 127.0.0.1 login ann password pw\n")
    assert load(server.url("moved/data")).to_list() == ROWS
    monkeypatch.setenv("NETRC", str(netrc := tmp_path / "broken"))
    netrc.write_text(f"machine 127.0.0.1 {SECRET}\n")
    with pytest.warns(UserWarning, match="broken cannot be read as a netrc file, so"), pytest.raises(PermissionError):
        load(server.url("data"))


@pytest.mark.filterwarnings("error")
def test_storage_options_that_have_no_effect_are_named(server):
    Finder({"s3": {"anon": True}, "client_kwargs": {"headers": {}}}).resolve([server.url("data")])
    with pytest.warns(UserWarning, match="has 'header', 'auth' in 'client_kwargs', which parmap does not use"):
        Finder({"http": {"header": {}, "client_kwargs": {"auth": 1}}}).resolve([server.url("data")])


def test_a_cookie_that_a_redirect_sets_is_sent_back_beside_the_users_own(server):
    assert load(server.url("gate/data"), storage_options={"headers": {"cookie": "own=1"}}).to_list() == ROWS
    assert server.requests[-1]["headers"]["cookie"] == "own=1; pass=1"
    assert fetch_many([server.url("gate/data")]) == [LINES]
    server.set(headers={"Location": "/data"}, failures=99, failure_status=302)
    with pytest.raises(DataFileError, match="redirects more than 10 times"):
        load(server.url("data"))


def test_no_credential_and_no_cookie_follows_a_redirect_to_another_server(server, tmp_path):
    server.set(headers={"Set-Cookie": "session=1; Path=/"})
    options = {"headers": {"X-Api-Key": "k", "Cookie": "own=1", "User-Agent": "mine"}}
    with serve(tmp_path) as other:
        for target in (other.url("data"), server.url("data").replace("127.0.0.1", "localhost")):
            url = server.url("moved/").replace("//", "//ann:pw@") + f"?to={target}"
            assert load(url, storage_options=options).to_list() == ROWS
        requests = server.requests + other.requests
    for request in requests:
        sent = request["headers"].keys() & {"authorization", "cookie", "x-api-key"}
        assert (len(sent), request["headers"]["user-agent"]) == (0 if request["name"] == "data" else 3, "mine")


def test_https_trusts_a_file_or_a_folder_of_authorities_and_no_other(tmp_path, monkeypatch):
    authority, folder = trustme.CA(), tmp_path / "authorities"
    folder.mkdir()
    authority.cert_pem.write_to_path(folder / "ours.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    (hashed := tmp_path / "hashed").mkdir()
    name = subprocess.check_output(["openssl", "x509", "-hash", "-noout", "-in", folder / "ours.pem"], text=True)
    authority.cert_pem.write_to_path(hashed / f"{name.strip()}.0")
    (tmp_path / "data").write_bytes(LINES)
    with serve(tmp_path, certificate=tmp_path / "server.pem") as server:
        with pytest.raises(DataFileError, match=r"in 4 tries.*CERTIFICATE_VERIFY_FAILED.*REQUESTS_CA_BUNDLE"):
            load(server.url("data"))
        for bundle in (folder / "ours.pem", folder, hashed):
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(bundle))
            server.drop(after=1000)
            assert list(load(server.url("data"), streaming=True)) == ROWS
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "absent"))
        with pytest.raises(DataFileError, match="absent, where there is no certificate"):
            load(server.url("data"))


def test_replicas_with_different_etags_are_read_as_the_error_advises(server, tmp_path):
    server.set(replicas=True)
    with pytest.raises(DataFileError, match="changed while it was in use") as caught:
        load(server.url("data"))
    options = eval(re.search(r"storage_options=(\{.*?\})", str(caught.value))[1])
    assert load(server.url("data"), storage_options=options).to_list() == ROWS
    (tmp_path / "data").write_bytes(LINES.replace(b"row", b"ROW"))
    assert load(server.url("data"), storage_options=options)[0]["text"] == "ROW 0"
    stream = load(server.url("data"), storage_options=options, streaming=True)
    (tmp_path / "data").write_bytes(LINES * 2)
    with pytest.raises(DataFileError, match="bytes and now has"):
        list(stream)


SIGNATURES = [
    "X-Amz-Algorithm=A&X-Amz-Credential=c{0}&X-Amz-Date={0}&X-Amz-Expires=9&X-Amz-Signature={0}",
    "AWSAccessKeyId=a&Signature={0}&Expires={0}",
    "sv=1&st={0}&se={0}&sp=r&sig={0}",
    "token={0}&expires={0}",
]


@pytest.mark.parametrize("signature", SIGNATURES)
def test_a_renewed_signature_hits_and_resumes_but_a_query_for_other_content_does_not(server, tmp_path, signature):
    (tmp_path / "other").write_bytes(LINES.replace(b"row 2999", b"ROW 2999"))
    server.set(etag="the same for both")
    first, renewed, other = (
        f"{server.url('get')}?name={name}&{signature.format(n)}" for n, name in enumerate(["data", "data", "other"])
    )
    assert load(first).cache_files == load(renewed).cache_files
    assert load(other)[-1]["text"] == "ROW 2999"
    stream = load(first, streaming=True)
    next(iter(stream))
    resumed = load(renewed, streaming=True)
    resumed.load_state_dict(stream.state_dict())
    assert list(resumed) == ROWS[1:]
    with pytest.raises(DataFileError, match="the query of a URL changed"):
        load(other, streaming=True).load_state_dict(stream.state_dict())


def test_a_token_that_selects_the_content_misses(server, tmp_path):
    server.set(etag="the same for both")
    assert load(server.url("data") + "?token=a").to_list() == ROWS
    (tmp_path / "data").write_bytes(LINES.replace(b"row", b"ROW"))
    assert load(server.url("data") + "?token=b")[0]["text"] == "ROW 0"


@pytest.mark.parametrize("query", ["key=a&author=b", "pageToken=a", "sp=1&st=2", "versionId=3&policy=x"])
def test_parameters_that_only_resemble_a_signature_are_kept(query):
    assert without_signature(f"https://host/a?{query}") == f"https://host/a?{query}"


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("zip://a?.csv::https://ann:p@ss@host/a.zip?sig=1", "zip://a?.csv::https://host/a.zip"),
        ("simplecache::ftp://ann:p/w@host/a", "simplecache::ftp://host/a"),
        ("http://ann:pw@[::1]:80/pkg@1/a?b::c", "http://[::1]:80/pkg@1/a"),
        ("https://host:8080/pkg@1/a", "https://host:8080/pkg@1/a"),
        ("ftp://ann:p/w@x@host/a", "ftp://host/a"),
        ("https://ann:12/x@host/a?sig=1", "https://***@host/a"),
        ("zip://a::ftp://ann.lee:/x@10.0.0.1:21/a.zip", "zip://a::ftp://***@10.0.0.1:21/a.zip"),
        ("https://ann:12?x@host/a", "https://***@host/a"),
        ("https://host:8080/icon@small.png", "https://host:8080/icon@small.png"),
        ("http://127.0.0.1:8080/repo@main/a", "http://127.0.0.1:8080/repo@main/a"),
        ("https://host:8080/user=ann@x.org/a?b=c@d/e", "https://host:8080/user=ann@x.org/a"),
        ("az://box/a?sv=1&sig=2", "az://box/a"),
    ],
)
def test_a_public_name_has_no_password_and_no_query(url, name):
    assert public_name(url) == name


def test_a_password_that_passes_for_a_port_and_a_path_is_taken_out_of_a_librarys_words():
    said = "Pool(host='ann', port=1234): no answer for /horse@host/a"
    assert redact(said, "http://ann:1234/horse@host/a", {}) == "Pool(host='ann', port=***): no answer for /***@host/a"


def chain_of(error):
    return "" if error is None else f"{error!r} {error} {chain_of(error.__cause__)} {chain_of(error.__context__)}"


@pytest.mark.parametrize("wrapper", ["", "zip://rows.jsonl::"])
def test_no_secret_shows_in_an_error_a_log_or_a_stored_file(server, tmp_path, cache_dir, caplog, wrapper):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "good.zip").write_bytes(zipped(LINES))
    (tmp_path / "bad.zip").write_bytes(zipped(b"oops"))

    def url(name, password=SECRET):
        return wrapper + server.url(name).replace("//", f"//ann:{password}@") + f"?signature={SECRET}"

    shown = []

    def fails(call, *arguments, **keywords):
        with pytest.raises((OSError, ValueError)) as caught:
            call(*arguments, **keywords)
        shown.extend([chain_of(caught.value), *traceback.format_exception(caught.value)])

    assert load(url("good.zip")).map(lambda row: {"m": repr(row)}).num_rows == len(ROWS)
    stream = load(url("good.zip"), streaming=True)
    next(iter(stream))
    shown += [repr(stream), repr(stream.state_dict()), repr(Finder().resolve([url("good.zip")])), repr(stream.info)]
    for bad in (url("absent.zip"), url("bad.zip"), url("good.zip", f"{SECRET}/x")):
        fails(load, bad)
    fails(fetch_many, [url("absent.zip")])
    fails(load, server.url("good.zip"), storage_options={"headers": {"Authorization": f"Bearer {SECRET}\n"}})
    fails(load, server.url("moved/") + f"?to={server.url('absent')}%3Fsig%3D{SECRET}")
    server.set(drop_always=0)
    fails(load, url("good.zip"), download_mode="force_redownload")
    server.fail(times=999)
    fails(load, url("good.zip"))
    stored = [path.read_bytes() for path in cache_dir.rglob("*") if path.is_file()]
    assert stored
    assert not [data for data in stored if SECRET.encode() in data]
    assert "/good.zip" in caplog.text
    assert [text for text in (*shown, *caplog.messages) if SECRET in text] == []


@pytest.mark.parametrize("etag", [True, False])
def test_the_version_of_a_fetched_file_tells_whether_it_has_changed(server, tmp_path, etag):
    server.set(etag=etag)
    versions = {}
    locations = [server.url("data"), str(tmp_path / "data"), f"file://{tmp_path}/data"]
    fetch_many(locations, versions.__setitem__)
    with pytest.raises(FileNotFoundError):
        fetch_many([server.url("new")], versions.__setitem__)
    assert [has_version(*pair) for pair in versions.items()] == [True] * 4
    (tmp_path / "new").write_bytes(LINES[::-1])
    (tmp_path / "data").write_bytes(LINES[1:])
    assert [has_version(*pair) for pair in versions.items()] == [False] * 4


def test_ctrl_c_ends_the_program_though_a_server_is_silent(server):
    """With `ThreadPoolExecutor` in place of our threads, the program would not end until the server answers."""
    server.set(together=3)
    code = "import sys; from parmap.files.fetch import fetch_many; fetch_many(sys.argv[1:])"
    command = [sys.executable, "-c", code, server.url("a"), server.url("b")]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while server.most_at_once < 2 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT
    assert [request["status"] for request in server.requests] == [None, None]


def test_the_standard_librarys_pools_of_threads_would_not_do(run_script):
    done = run_script(
        """
        import concurrent.futures, multiprocessing.pool, threading

        multiprocessing.pool.ThreadPool(1).terminate()
        print("fixes the start method:", multiprocessing.get_start_method(allow_none=True) is not None)

        def silent_server():
            while not threading._SHUTTING_DOWN:
                threading.Event().wait(0.01)
            threading.Event().wait(0.2)
            print("delays the exit: True")

        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(silent_server)
        pool.shutdown(wait=False)
        """
    )
    assert done.stdout == "fixes the start method: True\ndelays the exit: True\n"


@pytest.mark.parametrize("window", [zlib.MAX_WBITS, -zlib.MAX_WBITS])
def test_deflated_data_that_is_cut_short_is_refused(server, tmp_path, window):
    server.set(headers={"Content-Encoding": "deflate"})
    (tmp_path / "data").write_bytes(zlib.compress(LINES, wbits=window))
    assert load(server.url("data")).to_list() == ROWS
    (tmp_path / "data").write_bytes(zlib.compress(LINES, wbits=window)[:-50])
    for read in (lambda url: load(url, "text"), lambda url: fetch_many([url])):
        with pytest.raises(DataFileError, match="cut short"):
            read(server.url("data"))


def test_a_mistake_in_a_url_a_header_or_a_proxy_is_named_without_its_secret(server, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    url = server.url("data").replace("//", f"//ann:{SECRET}@")
    monkeypatch.setenv("http_proxy", f"socks5://ann:{SECRET}@127.0.0.1:{server.port}")
    monkeypatch.setenv("no_proxy", "")
    for cause, call in {
        "Name the format": lambda: load_dataset(url),
        "Pass it as a string": lambda: load(Path(url)),
        "takes paths": lambda: load([[url]]),
        "Unable to find": lambda: load(server.url("absent") + f"#access_token={SECRET}"),
        "Unable to find 'zip://a::simplecache::http": lambda: load(f"zip://a::simplecache::{url}.zip"),
        "tar://a::http": lambda: load(f"tar://a::{url}"),
        "line break": lambda: load(url, storage_options={"headers": {"X-Key": f"{SECRET}\n".encode()}}),
        "http_proxy": lambda: load(f"http://127.0.0.2:{server.port}/data"),
    }.items():
        with pytest.raises((OSError, ValueError), match=cause) as caught:
            call()
        assert SECRET not in "".join([*traceback.format_exception(caught.value), *caplog.messages]), cause
