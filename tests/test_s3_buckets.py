"""S3 Express, access points, AWS's other hosts, and customers' keys."""

import base64

import boto3
import pytest
import trustme
from aws import Aws, signer
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.httpsession import URLLib3Session
from botocore.parsers import RestXMLParser
from destinations import is_part, make_model, push, start_push
from servers import FileServer, Reply, Server, point_aws_at, redirect, running_minio, s3_error, save_model
from support import assert_same, fails

import weightlift

DIRECTORY = "models--usw2-az1--x-s3"
ACCESS_POINT = "arn:aws:s3:eu-west-1:123456789012:accesspoint/reader"
OUTPOST = "arn:aws:s3-outposts:us-east-2:123456789012:outpost/op-01ac5d28a6a232904/accesspoint/reader"
LAMBDA = "arn:aws:s3-object-lambda:us-east-2:123456789012:accesspoint:reader"


@pytest.fixture(autouse=True)
def proxy(serve, monkeypatch):
    """Takes whatever is addressed to AWS itself, and refuses it."""
    server = serve(Server())
    server.fail(407)
    settings = {"ALL_PROXY": server.url, "AWS_REGION": "us-west-2", "AWS_DEFAULT_REGION": "us-west-2"}
    for name, value in {**settings, "AWS_ACCESS_KEY_ID": "ENV", "AWS_SECRET_ACCESS_KEY": "ENV-secret"}.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture(scope="module")
def endpoint_rules():
    """botocore's reading of AWS's own rules."""
    return boto3.Session("a", "b").client("s3", "us-west-2")._ruleset_resolver._provider


@pytest.mark.parametrize(
    ("bucket", "region", "fips", "dual_stack"),
    [
        *[(name, "us-west-2", on, on) for name in ("models", DIRECTORY, ACCESS_POINT) for on in (False, True)],
        ("my.models", "us-west-2", False, True),
        ("reader--usw2-lax1-az1--xa-s3", "us-west-2", True, False),
        ("reader-abcdefgh-s3alias", "us-west-2", False, False),
        (OUTPOST, "us-west-2", False, False),
        (LAMBDA, "us-west-2", True, False),
        ("arn:aws-cn:s3:cn-north-1:123456789012:accesspoint/reader", "cn-northwest-1", False, False),
        *[("models", name, False, False) for name in ("cn-north-1", "eusc-de-east-1", "us-gov-west-1")],
        *[("models", name, False, False) for name in ("us-iso-east-1", "us-isob-east-1", "eu-isoe-west-1")],
    ],
)
def test_the_host_is_the_one_that_botocore_chooses(
    proxy, endpoint_rules, monkeypatch, bucket, region, fips, dual_stack
):
    monkeypatch.setenv("AWS_USE_FIPS_ENDPOINT", str(fips))
    monkeypatch.setenv("AWS_USE_DUALSTACK_ENDPOINT", str(dual_stack))
    with pytest.raises(weightlift.Error):
        weightlift.open(f"s3://{bucket}/m", storage_options={"region": region})
    expected = endpoint_rules.resolve_endpoint(Bucket=bucket, Region=region, UseFIPS=fips, UseDualStack=dual_stack)
    assert {request.target for request in proxy.log} == {expected.url.split("/")[2] + ":443"}


def test_a_profile_may_ask_for_fips_and_shut_out_an_endpoint(proxy, isolated, monkeypatch, deaf_url):
    (isolated / ".aws").mkdir()
    config = "use_fips_endpoint = true\nignore_configured_endpoint_urls = true\ns3 =\n  use_dualstack_endpoint = true"
    (isolated / ".aws/config").write_text(f"[default]\n{config}\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", deaf_url)
    with pytest.raises(weightlift.Error):
        weightlift.open("s3://models/m")
    assert proxy.log[0].target == "models.s3-fips.dualstack.us-west-2.amazonaws.com:443"


@pytest.mark.parametrize(
    ("arn", "code", "said"),
    [
        ("arn:aws:s3::123456789012:accesspoint/mfzwi23gnjvgw.mrap", "unsupported", "nearest of its buckets"),
        ("arn:aws:s3:::bucket", "invalid_argument", "s3://bucket/prefix"),
        ("arn:aws:s3:us-west-2:123456789012:accesspoint/a.example.com", "invalid_argument", "not the ARN"),
        ("arn:aws:sqs:us-west-2:123456789012:accesspoint/a", "invalid_argument", "not the ARN"),
    ],
)
def test_an_arn_that_cannot_be_used_is_refused_unasked(proxy, arn, code, said):
    with fails(code, said):
        weightlift.open(f"s3://{arn}/m")
    assert not proxy.log


@pytest.mark.parametrize(
    ("arn", "host", "service", "region"),
    [
        (ACCESS_POINT, "reader-123456789012", "s3", "eu-west-1"),
        (OUTPOST, "reader-123456789012.op-01ac5d28a6a232904", "s3-outposts", "us-east-2"),
        (LAMBDA, "reader-123456789012", "s3-object-lambda", "us-east-2"),
    ],
)
def test_an_access_point_is_signed_for_its_own_service_and_region(
    serve, tmp_path, monkeypatch, arn, host, service, region
):
    def route(request, reply):
        if reply.status not in (400, 403):
            request.target = request.target.replace(f"{host}.s3.localhost", "s3/bucket")
            return FileServer.answer(aws, request)

    model, aws = save_model(tmp_path / "bucket/m"), serve(Aws(tmp_path))
    aws.service, aws.region = service, region
    aws.hook(route)
    monkeypatch.setenv("ALL_PROXY", aws.url)
    assert_same(weightlift.load(f"s3://{arn}/m", storage_options={"endpoint_url": "http://s3.localhost"}), model)


class Express(Aws):
    """A directory bucket: the user's key opens a session, and only a session's key does anything else."""

    service, token_header = "s3express", "x-amz-s3session-token"

    def answer(self, request):
        reply, is_session = super().answer(request), signer(request)[0] in self.issued
        if reply.status in (400, 403):
            return reply
        if is_session == ("session" in request.query) or (is_session and request.headers["x-amz-security-token"]):
            return s3_error(403, "AccessDenied")
        return reply if is_session else Reply(200, self.session())

    def session(self):
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in self.issue(300).items() if name != "Token")
        return f"<CreateSessionResult><Credentials>{fields}</Credentials></CreateSessionResult>".encode()


class TestExpress:
    @pytest.fixture
    def express(self, serve, tmp_path, monkeypatch):
        server = serve(Express(tmp_path))
        server.region = "us-west-2"
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_SESSION_TOKEN", "the-users-token")
        return server

    def test_the_stand_ins_session_is_one_that_botocore_reads(self, express):
        shape = boto3.Session()._session.get_service_model("s3").operation_model("CreateSession").output_shape
        parsed = RestXMLParser().parse({"status_code": 200, "headers": {}, "body": express.session()}, shape)
        assert set(parsed["Credentials"]) == {"AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration"}

    def test_one_session_serves_until_it_expires(self, express, tmp_path):
        model = save_model(tmp_path / DIRECTORY / "m")
        with weightlift.open(f"s3://{DIRECTORY}/m") as checkpoint:
            assert_same(checkpoint.load(), model)
            assert len(express.issued) == 1
            express.expired.update(express.issued)
            assert_same(checkpoint.load(), model)
        assert len(express.issued) == 2

    def test_a_refused_session_names_its_permission(self, express):
        express.hook(lambda *_: s3_error(403, "AccessDenied"))
        with fails("access_denied", "s3express:CreateSession"):
            weightlift.open(f"s3://{DIRECTORY}/m")

    def test_a_push_signs_with_the_session_and_lists_only_folders(self, express, minio_process, tmp_path):
        def store_in_minio(request, reply):
            if reply.status not in (400, 403) and "session" not in request.query:
                names = [
                    name for name in request.headers if name.lower().startswith(("if-", "range", "x-amz-checksum"))
                ]
                url = minio_process.url + request.target.replace(DIRECTORY, "express")
                copy = AWSRequest(request.method, url, {name: request.headers[name] for name in names}, request.body)
                S3SigV4Auth(Credentials(minio_process.key, minio_process.secret), "s3", "us-east-1").add_auth(copy)
                answer = URLLib3Session().send(copy.prepare())
                kept = {name: value for name, value in answer.headers.items() if name.lower() != "content-length"}
                return Reply(answer.status_code, answer.content, kept)

        minio_process.upload(tmp_path / "nothing", "express")
        express.hook(store_in_minio)
        tensors = make_model(tmp_path / "m", shards=1)
        # Only a push that follows a killed one looks for unfinished uploads.
        with start_push(tmp_path / "m", f"s3://{DIRECTORY}/m") as killed:
            express.hook(lambda *_: killed.kill(), when=is_part, times=1)
            killed.communicate()
        push(tmp_path / "m", f"s3://{DIRECTORY}/m")
        assert (
            weightlift.load(f"s3://{DIRECTORY}/m", framework="numpy")["layers.0"].tobytes()
            == tensors["layers.0"].tobytes()
        )
        assert {r.query["prefix"] for r in express.log if "uploads" in r.query and r.method == "GET"} == {"m/"}


class TestCustomerKeys:
    KEY = bytes(range(32))

    @pytest.fixture(scope="class")
    @classmethod
    def minio(cls, tmp_path_factory):
        with running_minio(tmp_path_factory.mktemp("minio"), trustme.CA()) as server:
            server.client().create_bucket(Bucket="keyed")
            yield server

    @pytest.fixture
    def client(self, minio, monkeypatch):
        point_aws_at(monkeypatch, minio.url, minio.key, minio.secret)
        monkeypatch.setenv("AWS_CA_BUNDLE", minio.ca_bundle)
        monkeypatch.delenv("ALL_PROXY")
        return minio.client()

    @staticmethod
    def option(key):
        return {"sse_customer_key": base64.b64encode(key).decode()}

    def test_what_boto3_encrypts_loads_with_its_key_alone(self, client, tmp_path):
        model = save_model(tmp_path / "m")
        for path in (tmp_path / "m").iterdir():
            key = {} if path.suffix == ".json" else {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": self.KEY}
            client.put_object(Bucket="keyed", Key=f"m/{path.name}", Body=path.read_bytes(), **key)
        cached = {"cache_dir": tmp_path / "cache"}
        assert_same(weightlift.load("s3://keyed/m", storage_options=self.option(self.KEY), **cached), model)
        for options in ({}, cached):
            with fails("access_denied", "SSE-C", "give that key"):
                weightlift.load("s3://keyed/m", **options)
        wrong = self.option(bytes(32))
        with fails("access_denied", "`sse_customer_key` is") as caught:
            weightlift.load("s3://keyed/m", storage_options=wrong)
        assert wrong["sse_customer_key"] not in str(caught.value)

    def test_what_is_pushed_opens_in_boto3_with_the_key(self, client, tmp_path):
        make_model(tmp_path / "m", shards=1)
        flag = "--dest-option=sse_customer_key=" + self.option(self.KEY)["sse_customer_key"]
        push(tmp_path / "m", "s3://keyed/pushed", flag)
        for path in (tmp_path / "m").iterdir():
            key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": self.KEY}
            assert (
                client.get_object(Bucket="keyed", Key=f"pushed/{path.name}", **key)["Body"].read() == path.read_bytes()
            )

    def test_the_key_follows_no_redirect(self, serve, tmp_path, monkeypatch):
        model, authority = save_model(tmp_path / "bucket/m"), trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        gateway = serve(Server(authority.issue_cert("127.0.0.1")))
        node = serve(FileServer(tmp_path, authority.issue_cert("127.0.0.1")))
        gateway.hook(lambda request, _: redirect(node.url + request.target, 307))
        options = {"endpoint_url": gateway.url, "ca_bundle": tmp_path / "ca.pem", **self.option(self.KEY)}
        assert_same(weightlift.load("s3://bucket/m", storage_options=options), model)
        seen = [any("customer" in name for r in server.log for name in r.headers) for server in (gateway, node)]
        assert seen == [True, False]

    @pytest.mark.parametrize(
        ("scheme", "key", "said"), [("http", KEY, "in the clear"), ("https", b"short", "256 bits")]
    )
    def test_a_bad_key_or_endpoint_is_refused(self, files, scheme, key, said):
        options = {"endpoint_url": files.url.replace("http", scheme), **self.option(key)}
        with fails("invalid_argument", said):
            weightlift.open("s3://bucket/m", storage_options=options)
        assert not files.log
