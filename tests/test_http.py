"""Plain web servers, sound and unsound."""

import base64
import gzip
import os
import time
from dataclasses import replace
from datetime import datetime
from email.utils import formatdate
from pathlib import Path

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from servers import FileServer, Reply, Server, free_port, redirect, save_model
from support import assert_same, command, fails

import weightlift

FILE = "m/model.safetensors"
PAGE = Reply(200, b"<!DOCTYPE html><title>Sign in</title>", {"Content-Type": "text/html; charset=utf-8"})


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "m", shards=1)


@pytest.fixture
def url(files, model):
    return f"{files.url}/{FILE}"


def is_data(request):
    """Whether it reads tensors, not a header or a size."""
    return bool(request.range and request.range.start)


def ignore(server, *names, **which):
    """Makes the server blind to these headers of a request."""

    def answer(request, _):
        for name in names:
            del request.headers[name]
        return server.answer(request)

    server.hook(answer, **which)


def omit(server, *names, **which):
    def edit(_, reply):
        reply.headers = {name: value for name, value in reply.headers.items() if name not in names}

    server.hook(edit, **which)


def weaken(server):
    server.hook(lambda _, reply: reply.headers.update(ETag="W/" + reply.headers.get("ETag", '""')))


@pytest.mark.parametrize("path", ["m", "m/", "m/model.safetensors.index.json"])
def test_shards_are_found_without_a_listing(files, tmp_path, path):
    model = save_model(tmp_path / "m")
    assert_same(weightlift.load(f"{files.url}/{path}"), model)


def test_odd_characters_in_a_path_reach_the_server(files, tmp_path):
    model = save_model(tmp_path / "a b+c%#é")
    assert_same(weightlift.load(f"{files.url}/a%20b+c%25%23é/"), model)


def test_an_absent_folder_says_that_servers_cannot_be_listed(files):
    with fails("not_found", "cannot be listed"):
        weightlift.load(f"{files.url}/nothing")


def test_an_empty_file_is_named_as_such(url, tmp_path):
    (tmp_path / FILE).write_bytes(b"")
    with fails("not_a_checkpoint", "empty"):
        weightlift.load(url)


def ranges_or_if_match(server):
    ignore(server, "Range", when=lambda request: "If-Match" in request.headers)


QUIRKS = {
    "ranges or If-Match": ranges_or_if_match,
    "sound": lambda server: None,
    "no ranges": lambda server: ignore(server, "Range"),
    "no If-Match": lambda server: ignore(server, "If-Match"),
    "no ranges or If-Match": lambda server: ignore(server, "Range", "If-Match"),
    "no ETag": lambda server: omit(server, "ETag"),
    "weak ETag": weaken,
    "ETag only on HEAD": lambda server: (
        ignore(server, "If-Match"),
        omit(server, "ETag", "Last-Modified", when=lambda request: request.method == "GET"),
    ),
    "no HEAD or ETag": lambda server: (omit(server, "ETag"), server.fail(405, when=lambda r: r.method == "HEAD")),
    "chunked": lambda server: server.hook(lambda _, reply: setattr(reply, "chunked", True)),
    "all is HTML": lambda server: server.hook(lambda _, reply: reply.headers.update({"Content-Type": "text/html"})),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_quirky_server_gives_the_right_bytes_or_notices_a_new_file(files, url, model, tmp_path, quirk):
    QUIRKS[quirk](files)
    os.utime(tmp_path / FILE, (1e9, 1e9))
    with weightlift.open(url) as checkpoint:
        assert_same(checkpoint.load(), model)
        save_model(tmp_path / "m", shards=1, seed=1)
        with fails("changed", FILE) as caught:
            checkpoint.load()
        assert caught.value.retryable


def test_with_no_version_at_all_a_new_size_is_noticed(files, url, model, tmp_path):
    omit(files, "ETag", "Last-Modified")
    with weightlift.open(url) as checkpoint:
        assert_same(checkpoint.load(), model)
        (tmp_path / FILE).write_bytes(bytes(500_000))
        with fails("changed"):
            checkpoint.load()


def test_a_removed_file_has_changed(url, tmp_path):
    with weightlift.open(url) as checkpoint, fails("changed"):
        (tmp_path / FILE).unlink()
        checkpoint.load()


def test_without_ranges_a_load_reads_the_file_once(files, url, model):
    ignore(files, "Range")
    with weightlift.open(url) as checkpoint:
        files.reset()
        assert_same(dict(checkpoint.stream(memory_limit="64KiB")), model)
    assert len(files.log) <= 1


@pytest.mark.parametrize("untagged", ["", "GET"])
def test_a_proxy_that_drops_the_range_of_a_conditional_request_still_gives_ranges(files, url, model, untagged):
    ranges_or_if_match(files)
    omit(files, "ETag", when=lambda request: request.method == untagged)
    with weightlift.open(url) as checkpoint:
        files.reset()
        assert_same(checkpoint.load(select="layers.0.2"), {"layers.0.2": model["layers.0.2"]})
    assert files.bytes_sent == model["layers.0.2"].nbytes


def test_short_ranges_are_continued(files, url, model):
    def shorten(request, _):
        request.headers.replace_header("Range", f"bytes={request.range.start}-{request.range[:50_000][-1]}")
        return files.answer(request)

    files.hook(shorten, when=is_data)
    assert_same(weightlift.load(url), model)


@pytest.mark.parametrize(
    "claim", ["bytes {next}-{stop}/{size}", "bytes 0-9/{size}", "bytes 9-0/{size}", "bytes */*", "pages 1-2/3", None]
)
def test_a_wrong_content_range_is_refused(files, url, tmp_path, claim):
    size = (tmp_path / FILE).stat().st_size

    def lie(request, reply):
        del reply.headers["Content-Range"]
        if claim:
            span = request.range
            reply.headers["Content-Range"] = claim.format(next=span.start + 1, stop=span.stop, size=size)

    files.hook(lie, when=is_data)
    with fails("io", "the server of", FILE):
        weightlift.load(url)


def test_a_part_sent_as_the_whole_is_refused(files, url):
    files.hook(lambda _, reply: Reply(200, reply.body), when=is_data)
    with fails("io", "without saying which"):
        weightlift.load(url)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_compressed_reply_is_refused(files, url, chunked):
    def compress(_, reply):
        return Reply(206, gzip.compress(reply.body), {**reply.headers, "Content-Encoding": "gzip"}, chunked=chunked)

    files.hook(compress, when=is_data)
    with fails("io", "the server of"):
        weightlift.load(url)


@pytest.mark.parametrize("path", [FILE, "m"])
def test_a_login_page_is_named_as_html(files, path):
    files.hook(lambda *_: PAGE)
    with fails("not_a_checkpoint", "HTML"):
        weightlift.load(f"{files.url}/{path}")


def test_a_page_for_every_unknown_path_hides_no_model(files, model):
    files.hook(lambda _, reply: PAGE if reply.status == 404 else reply)
    assert_same(weightlift.load(f"{files.url}/m"), model)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_page_in_the_middle_of_a_load_is_not_taken_for_weights(files, url, chunked):
    files.hook(lambda *_: Reply(200, PAGE.body * 20_000, PAGE.headers, chunked=chunked), when=is_data)
    with fails("io", "HTML"):
        weightlift.load(url)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_followed_once_and_remembered(files, model, status):
    files.hook(lambda *_: redirect(f"../{FILE}", status), when=lambda request: request.path.startswith("/latest"))
    assert_same(weightlift.load(f"{files.url}/latest/model.safetensors"), model)
    assert sum(request.path == "/latest/model.safetensors" for request in files.log) == 1


def test_a_redirect_that_works_only_once_is_fetched_each_time(files, model, serve):
    front, used = serve(Server()), set()
    front.hook(lambda request, _: redirect(f"{files.url}/{FILE}?ticket={request.at}"))
    files.hook(lambda request, _: Reply(403) if request.target in used else used.add(request.target))
    assert_same(weightlift.load(f"{front.url}/{FILE}"), model)


@pytest.mark.parametrize("etag", ['"5f3c-1a2b"', f'"{"0a" * 16}"'])
@pytest.mark.parametrize("status", [404, 500])
def test_a_redirect_that_moves_in_a_load_is_followed_only_if_the_etag_is_a_digest(files, model, tmp_path, etag, status):
    is_digest = len(etag) > 32
    save_model(tmp_path / "next", shards=1, seed=0 if is_digest else 1)
    ignore(files, "If-Match", "If-Range", "If-Unmodified-Since")
    files.hook(lambda _, reply: reply.headers.update({"ETag": etag, "Last-Modified": formatdate(0, usegmt=True)}))
    targets = iter([f"/{FILE}"])
    files.hook(lambda *_: redirect(next(targets, "/next/model.safetensors")), when=lambda it: "/latest/" in it.path)
    with weightlift.open(f"{files.url}/latest/model.safetensors") as checkpoint:
        # After this failure, the link is asked again where it leads.
        files.fail(status, when=lambda request: request.path == f"/{FILE}")
        if is_digest:
            assert_same(checkpoint.load(), model)
        else:
            with fails("changed"):
                checkpoint.load()


def test_a_redirect_that_works_only_once_may_have_its_ticket_in_the_path(files, model, serve):
    front, used = serve(Server()), set()
    front.hook(lambda request, _: redirect(f"{files.url}/{request.at}/{FILE}"), when=lambda it: it.path == f"/{FILE}")

    def answer(request, _):
        if request.target in used:
            return Reply(403)
        used.add(request.target)
        request.target = f"/{FILE}"
        reply = files.answer(request)
        reply.headers["ETag"] = '"short"'
        return reply

    ignore(files, "If-Match", "If-Range")
    files.hook(answer)
    assert_same(weightlift.load(f"{front.url}/{FILE}"), model)


def test_a_redirect_loop_ends(files, url):
    files.hook(lambda request, _: redirect(request.target))
    with fails("io", "redirects more than"):
        weightlift.load(url)


def test_a_signed_url_is_sent_as_written_and_never_shown(files, tmp_path):
    model, query = save_model(tmp_path / "m"), "?sig=top%2Fsecret%3d&se=a+b"
    files.fail(403, when=lambda request: not request.target.endswith(query))
    assert_same(weightlift.load(f"{files.url}/m{query}"), model)
    for status, code in [(403, "access_denied"), (404, "not_found"), (500, "unavailable"), (418, "io")]:
        files.fail(status)
        with fails(code, FILE) as caught:
            weightlift.load(f"{files.url}/{FILE}{query}", timeout=0.3)
        assert "secret" not in str(caught.value)


def test_a_url_that_minio_signed_loads(minio, model, tmp_path):
    minio.upload(tmp_path / "m", "presigned", "a b")
    signed = minio.client().generate_presigned_url("get_object", {"Bucket": "presigned", "Key": "a b/" + FILE[2:]})
    assert_same(weightlift.load(signed), model)


@pytest.mark.parametrize(
    ("user", "options", "header"),
    [
        ("me:p%40ss-secret@", {}, "Basic " + base64.b64encode(b"me:p@ss-secret").decode()),
        ("", {"token": "a-secret\n"}, "Bearer a-secret"),
    ],
)
def test_credentials_go_to_their_server_and_no_further(files, model, serve, user, options, header):
    front = serve(Server())
    front.hook(lambda r, _: redirect(files.url + r.path) if r.headers["Authorization"] == header else Reply(401))
    source = f"http://{user}127.0.0.1:{front.port}/{FILE}"
    assert_same(weightlift.load(source, storage_options=options), model)
    assert not any(request.headers["Authorization"] for request in files.log)

    front.fail(401)
    with fails("access_denied", "401", "token or the password is current") as caught:
        weightlift.load(source, storage_options=options)
    assert "secret" not in str(caught.value)


def test_a_token_cannot_add_a_header(url):
    with fails("invalid_argument", "token"):
        weightlift.load(url, storage_options={"token": "a\r\nX-Other: b"})


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def bundle(authority, tmp_path):
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return tmp_path / "ca.pem"


@pytest.fixture
def secure(serve, authority, tmp_path):
    return serve(FileServer(tmp_path, authority.issue_cert("127.0.0.1", "models.localhost")))


def test_a_private_authority_is_trusted_only_when_named(secure, model, bundle, monkeypatch):
    with fails("io", "not trusted", "SSL_CERT_FILE"):
        weightlift.load(f"{secure.url}/{FILE}")
    assert_same(weightlift.load(f"{secure.url}/{FILE}", storage_options={"ca_bundle": bundle}), model)
    monkeypatch.setenv("SSL_CERT_FILE", str(bundle))
    assert_same(weightlift.load(f"{secure.url}/{FILE}"), model)


def test_a_certificate_for_another_name_or_time_is_refused(serve, authority, bundle):
    expired = authority.issue_cert("127.0.0.1", not_after=datetime(2020, 1, 1))
    for certificate, hint in [(authority.issue_cert("other.localhost"), "lists this name"), (expired, "clock")]:
        server = serve(Server(certificate))
        with fails("io", "not trusted", hint):
            weightlift.load(f"{server.url}/{FILE}", storage_options={"ca_bundle": bundle})
        assert not server.log


def test_a_self_signed_certificate_is_trusted_only_when_named(serve, model, tmp_path, bundle):
    """It is marked as a CA, as `openssl req -x509` marks it."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(2020, 1, 1), datetime(2100, 1, 1))
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    secret = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    server, options = serve(FileServer(tmp_path, trustme.LeafCert(secret, pem, []))), {"ca_bundle": bundle}
    source = f"https://localhost:{server.port}/{FILE}"
    with fails("io", "self-signed"):
        weightlift.load(source, storage_options=options)
    bundle.write_bytes(pem)
    assert_same(weightlift.load(source, storage_options=options), model)
    with fails("io", "lists this name"):
        weightlift.load(f"{server.url}/{FILE}", storage_options=options)


def test_https_to_a_plain_server_says_so(files, url):
    with fails("io", "write http://"):
        weightlift.load(url.replace("http:", "https:"), timeout=2)


@pytest.mark.parametrize(("name", "said"), [("absent.pem", "cannot read"), (FILE, "CA bundle")])
def test_a_bad_bundle_is_named(secure, model, tmp_path, name, said):
    with fails("io", said, name):
        weightlift.load(f"{secure.url}/{FILE}", storage_options={"ca_bundle": tmp_path / name})


def test_https_never_redirects_to_http(secure, files, url, bundle):
    secure.hook(lambda *_: redirect(url))
    with fails("io", "less secure"):
        weightlift.load(f"{secure.url}/{FILE}", storage_options={"ca_bundle": bundle})
    assert not files.log


@pytest.fixture
def proxy(serve, tmp_path, monkeypatch):
    """It wants a password. It answers plain requests itself, and tunnels the others."""
    server = serve(FileServer(tmp_path))
    server.hook(lambda *_: Reply(200), when=lambda request: request.method == "CONNECT")
    password = "Basic " + base64.b64encode(b"me:secret").decode()
    server.fail(407, when=lambda request: request.headers["Proxy-Authorization"] != password)
    return server


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_is_used_with_its_password(proxy, secure, model, bundle, monkeypatch, scheme):
    source, options = f"{scheme}://models.localhost:{secure.port}/{FILE}", {"ca_bundle": bundle}
    monkeypatch.setenv(f"{scheme}_proxy", f"http://me:secret@127.0.0.1:{proxy.port}")
    assert_same(weightlift.load(source, storage_options=options), model)
    assert {request.method for request in proxy.log} == {"GET" if scheme == "http" else "CONNECT"}

    monkeypatch.setenv(f"{scheme}_proxy", f"http://me:wrong-secret@127.0.0.1:{proxy.port}")
    with fails("access_denied", "proxy", "407") as caught:
        weightlift.load(source, storage_options=options)
    assert "secret" not in str(caught.value)


def test_loopback_goes_round_a_proxy(proxy, url, model, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert_same(weightlift.load(url), model)
    assert not proxy.log


@pytest.mark.parametrize("when", [lambda request: True, is_data], ids=["opening", "reading"])
@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "cut", "stall"])
def test_a_passing_fault_is_survived(files, url, model, fault, when):
    if isinstance(fault, int):
        files.fail(fault, when=when, times=2)
    else:
        getattr(files, fault)(when=when, times=2)
    with weightlift.open(url, timeout=4) as checkpoint:
        assert_same(checkpoint.load(), model)
        assert checkpoint.report.retries + checkpoint.report.hedges >= 2


def test_a_cut_read_goes_on_from_where_it_stopped(files, url, model):
    files.cut(when=is_data, times=1)
    assert_same(weightlift.load(url, select="layers.0.2"), {"layers.0.2": model["layers.0.2"]})
    first, *_, last = (request.range for request in files.log if is_data(request))
    assert (last.start, last.stop) == (first.start + len(first) // 2, first.stop)


@pytest.mark.parametrize("form", [lambda: "1", lambda: formatdate(time.time() + 2.1, usegmt=True)], ids=["s", "date"])
def test_retry_after_is_obeyed(files, url, model, form):
    files.hook(lambda *_: Reply(429, headers={"Retry-After": form()}), times=1)
    assert_same(weightlift.load(url), model)
    assert files.log[1].at - files.log[0].at >= 1


def test_a_wait_past_the_timeout_is_not_begun(files, url):
    files.fail(429, {"Retry-After": "3600"})
    with fails("unavailable", "3600 s"):
        weightlift.load(url)
    assert len(files.log) == 1


@pytest.mark.parametrize("fault", ["500", "silent", "stopped"])
def test_a_source_that_stays_down_is_unavailable(files, url, fault):
    with weightlift.open(url, timeout=0.5) as checkpoint:
        if fault == "stopped":
            files.stop()
        files.hook(lambda _, reply: Reply(500) if fault == "500" else setattr(reply, "stall_at", 0))
        with fails("unavailable", str(files.port)) as caught:
            checkpoint.load()
    assert caught.value.retryable


def test_a_closed_port_is_unavailable():
    with fails("unavailable", "cannot connect", "refused"):
        weightlift.load(f"http://127.0.0.1:{free_port()}/{FILE}")


def test_a_refused_lookup_is_not_taken_for_an_empty_file(files, model, tmp_path):
    (tmp_path / "m/config.json").write_text("{}")
    (tmp_path / "m/merges.txt").touch()
    command("pull", f"{files.url}/m", tmp_path / "whole", check=True)
    assert (tmp_path / "whole/merges.txt").read_bytes() == b""
    files.fail(412, when=lambda request: request.path.endswith("config.json"))
    done = command("pull", f"{files.url}/m", tmp_path / "refused")
    assert done.returncode == 1 and "config.json" in done.stderr
    assert not (tmp_path / "refused/config.json").exists()


@pytest.mark.parametrize("to_path", [Path, os.path.abspath, Path("models").joinpath])
def test_a_url_that_became_a_path_is_refused_and_never_shown(url, to_path):
    with fails("invalid_argument", "lost a slash") as caught:
        weightlift.open(to_path(url.replace("://", "://user:hush@") + "?sig=hush"))
    assert "hush" not in str(caught.value)


def test_a_server_that_answers_every_path_with_the_weights_can_be_verified(files, model, url):
    files.hook(lambda request, _: files.answer(replace(request, target=f"/{FILE}")))
    with pytest.warns(weightlift.LoadWarning, match="no hash"):
        assert_same(weightlift.load(url, verify=True), model)
    assert {request.range for request in files.log if request.path.endswith("SHA256SUMS")} == {range(1)}
