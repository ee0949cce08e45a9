"""Servers that speak S3 in ways of their own."""

import os
import re
import subprocess
import sys

import pytest
from big import with_mount
from servers import FileServer, Reply, Server, point_aws_at, redirect, s3_error, save_model
from support import assert_same, command, fails

import weightlift

SOURCE = "s3://bucket/m"


def is_listing(request):
    return "delimiter" in request.query


@pytest.fixture
def model(tmp_path, files, monkeypatch):
    point_aws_at(monkeypatch, files.url)
    return save_model(tmp_path / "bucket/m")


def test_connections_are_spread_over_a_hosts_addresses_although_one_refuses(files, serve, model, tmp_path):
    class SecondFrontEnd(FileServer):
        address = ("127.0.0.2", files.port)

    (tmp_path / "hosts").write_text("".join(f"127.0.0.{n} s3.test\n" for n in (1, 2, 3)))
    with_hosts = with_mount('mount --bind "$0" /etc/hosts', tmp_path / "hosts")
    front_ends = [files, serve(SecondFrontEnd(tmp_path))]
    for server in front_ends:
        server.hook(lambda _, reply: reply.headers.update(Connection="close"))
    settings = {"AWS_ENDPOINT_URL": f"http://s3.test:{files.port}", "RESOLV_MULTI": "on"}
    subprocess.run(
        [*with_hosts, sys.executable, "-m", "weightlift", "load", SOURCE], env=os.environ | settings, check=True
    )
    assert all(server.log for server in front_ends)


class TestRedirects:
    @pytest.fixture
    def gateway(self, serve, files, model, monkeypatch):
        """It sends everything on to `files`."""
        server = serve(Server())
        server.hook(lambda request, _: redirect(files.url + request.target, 307))
        point_aws_at(monkeypatch, server.url)
        monkeypatch.setenv("AWS_SESSION_TOKEN", "a-token")
        return server

    def test_reads_are_followed_without_credentials(self, gateway, files, model):
        assert_same(weightlift.load(SOURCE), model)
        assert all(request.headers["x-amz-security-token"] for request in gateway.log)
        sent = {name.lower() for request in files.log for name in request.headers}
        assert sent == {"accept", "accept-encoding", "host", "if-match", "range", "user-agent"}

    def test_a_replaced_object_is_noticed_behind_one(self, gateway, tmp_path):
        with weightlift.open(SOURCE) as checkpoint, fails("changed"):
            save_model(tmp_path / "bucket/m", seed=1)
            checkpoint.load()

    def test_a_node_that_wants_credentials_is_named(self, gateway, files):
        files.hook(lambda *_: s3_error(403, "AccessDenied"))
        with fails("access_denied", f"redirected to {files.url}", "follow no redirect"):
            weightlift.load(SOURCE)

    def test_a_write_is_not_followed(self, gateway, files, tmp_path):
        done = command("push", tmp_path / "bucket/m", "s3://bucket/copy")
        assert done.returncode == 1 and f"to {files.url} (HTTP 307" in done.stderr
        assert {request.method for request in files.log} <= {"GET", "HEAD"}


class TestListings:
    @pytest.mark.parametrize("gives_marker", [True, False])
    @pytest.mark.parametrize("refusal", [None, s3_error(501, "NotImplemented"), s3_error(400, "InvalidArgument")])
    def test_the_first_version_is_paged_through(self, files, model, refusal, gives_marker):
        def first_version(request, _):
            if refusal and "list-type" in request.query:
                return refusal
            query = {"prefix": request.query["prefix"], "continuation-token": request.query.get("marker", "")}
            body = files._list("bucket", query).body.replace(b"NextContinuationToken", b"NextMarker")
            return Reply(200, body if gives_marker else re.sub(rb"<NextMarker>.*</NextMarker>", b"", body))

        files.page_size = 1
        files.hook(first_version, when=is_listing)
        assert_same(weightlift.load(SOURCE), model)
        assert len({request.query["marker"] for request in files.log if "marker" in request.query}) == 2

    @pytest.mark.parametrize("refusal", [s3_error(501, "NotImplemented"), s3_error(404, "NoSuchKey"), Reply(405)])
    def test_without_any_the_usual_names_are_tried(self, files, model, refusal):
        files.hook(lambda *_: refusal, when=is_listing)
        assert_same(weightlift.load(SOURCE), model)
        with fails("not_found", "cannot be listed"):
            weightlift.load("s3://bucket/other")


class TestWrongEtags:
    @pytest.fixture(autouse=True, params=["checks If-Match", "ignores If-Match"])
    def lists_one_etag_for_all(self, request, files):
        def unconditionally(asked, _):
            del asked.headers["If-Match"]
            return files.answer(asked)

        def constant(_, reply):
            reply.body = re.sub(rb"<ETag>[^<]*", b"<ETag>d41d8cd98f00b204e9800998ecf8427e", reply.body)

        files.hook(unconditionally, when=lambda _: request.param == "ignores If-Match")
        files.hook(constant, when=is_listing)

    def test_each_version_loads_and_is_cached_as_itself(self, files, model, tmp_path):
        assert_same(weightlift.load(SOURCE, cache_dir=tmp_path / "cache"), model)
        newer = save_model(tmp_path / "bucket/m", seed=1)
        assert_same(weightlift.load(SOURCE, cache_dir=tmp_path / "cache"), newer)
        files.reset()
        options = {"cache_dir": tmp_path / "cache", "storage_options": {"ignore_listed_etags": True}}
        assert_same(weightlift.load(SOURCE, **options), newer)
        assert max(files.asked(), default=0) < 1000

    def test_a_file_that_really_is_replaced_has_changed(self, model, tmp_path):
        with weightlift.open(SOURCE) as checkpoint, fails("changed"):
            save_model(tmp_path / "bucket/m", seed=1)
            checkpoint.load()
