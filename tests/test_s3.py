"""S3: addressing, permissions and the AWS credential chain."""

import hashlib
import json
import re
import sys
import time
from urllib.parse import parse_qsl

import pytest
import trustme
from aws import Aws, date_in, is_signed_well, signer
from servers import FileServer, Reply, Server, free_port, json_reply, point_aws_at, s3_error, save_model
from support import assert_same, command, fails

import weightlift

SOURCE = "s3://bucket/m"
ROLE = "arn:aws:iam::123456789012:role/reader"


@pytest.fixture(autouse=True)
def proxy(serve, monkeypatch):
    """Takes whatever is addressed to AWS itself, and refuses it."""
    server = serve(Server())
    monkeypatch.setenv("ALL_PROXY", server.url)
    return server


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "bucket/m")


@pytest.fixture
def aws(serve, tmp_path, model, monkeypatch):
    server = serve(Aws(tmp_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
    return server


@pytest.fixture
def setenv(monkeypatch):
    def each(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"AWS_{name}", str(value))

    return each


@pytest.fixture
def keys(setenv):
    setenv(ACCESS_KEY_ID="ENV", SECRET_ACCESS_KEY="ENV-secret")


@pytest.fixture
def write(isolated):
    """Writes a file in ~/.aws."""

    def file(name, text, encoding="utf-8"):
        path = isolated / ".aws" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding)
        return path

    return file


def pair(key):
    return f"aws_access_key_id = {key}\naws_secret_access_key = {key}-secret\n"


def assert_no_secret(error):
    assert not re.search("-secret|-token|Signature=", str(error))


@pytest.mark.parametrize("prefix", ["", "a b+c%20#?&=é/d"])
def test_minio_serves_any_key(minio, model, tmp_path, prefix):
    source = minio.upload(tmp_path / "bucket/m", f"keys{len(prefix)}", prefix)
    assert_same(weightlift.load(source), model)
    assert_same(weightlift.load(f"{source.rstrip('/')}/model.safetensors.index.json"), model)


def test_a_prefix_never_matches_a_longer_name(minio, tmp_path, model):
    minio.upload(tmp_path / "bucket/m", "prefixes", "model-v2")
    with fails("not_found", "s3://prefixes/model"):
        weightlift.load("s3://prefixes/model")


@pytest.mark.parametrize(
    ("variable", "said"),
    [
        ("ACCESS_KEY_ID", "AWS_ACCESS_KEY_ID"),
        ("SECRET_ACCESS_KEY", "AWS_SECRET_ACCESS_KEY"),
        ("SESSION_TOKEN", "token"),
    ],
)
def test_minio_refusing_a_credential_names_it(minio, model, tmp_path, setenv, variable, said):
    source = minio.upload(tmp_path / "bucket/m", "private")
    setenv(**{variable: "wrong-secret"})
    with fails("access_denied", said) as caught:
        weightlift.load(source)
    assert_no_secret(caught.value)


def test_an_absent_bucket_is_named(minio):
    for source in ["s3://absent/m", "s3://absent/m/model.safetensors"]:
        with fails("not_found", "no bucket absent", minio.url):
            weightlift.load(source)


def test_an_object_replaced_in_minio_has_changed(minio, model, tmp_path):
    with weightlift.open(minio.upload(tmp_path / "bucket/m", "replaced")) as checkpoint:
        save_model(tmp_path / "bucket/m", seed=1)
        minio.upload(tmp_path / "bucket/m", "replaced")
        with fails("changed"):
            checkpoint.load()


def test_a_role_assumed_in_minio_that_may_only_get_objects_loads(minio, model, tmp_path, setenv):
    source = minio.upload(tmp_path / "bucket/m", "getonly", "m")
    policy = {
        "Version": "2012-10-17",
        "Statement": [{"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": ["arn:aws:s3:::getonly/m/*"]}],
    }
    role = minio.client("sts").assume_role(RoleArn=ROLE, RoleSessionName="test", Policy=json.dumps(policy))
    given = role["Credentials"]
    setenv(ACCESS_KEY_ID=given["AccessKeyId"], SECRET_ACCESS_KEY=given["SecretAccessKey"])
    setenv(SESSION_TOKEN=given["SessionToken"])
    assert_same(weightlift.load(source), model)
    with fails("access_denied", "s3:ListBucket"):
        weightlift.load("s3://getonly/other")


def test_a_public_bucket_in_minio_needs_no_credentials(minio, model, tmp_path, monkeypatch):
    source = minio.upload(tmp_path / "bucket/m", "public", "m")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with fails("access_denied", "no credentials"):
        weightlift.load(source)
    allow = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::public/*"}
    minio.client().put_bucket_policy(
        Bucket="public", Policy=json.dumps({"Version": "2012-10-17", "Statement": [allow]})
    )
    assert_same(weightlift.load(source), model)
    point_aws_at(monkeypatch, minio.url, "other", "clouds")
    assert_same(weightlift.load(source, storage_options={"anonymous": True}), model)


def test_a_listing_is_read_to_its_last_page(aws, keys, model):
    aws.page_size = 1
    assert_same(weightlift.load(SOURCE), model)
    assert sum("list-type" in request.query for request in aws.log) == 3


def test_a_failed_listing_is_not_an_empty_one(aws, keys):
    aws.hook(lambda *_: Reply(200, b"<html><body>Console</body></html>"))
    with fails("io", "web console"):
        weightlift.load(SOURCE)
    aws.hook(lambda *_: s3_error(503, "SlowDown"))
    with fails("unavailable", "SlowDown"):
        weightlift.load(SOURCE, timeout=0.3)


def test_where_absent_keys_are_denied_the_usual_names_are_tried(aws, keys, model):
    aws.hook(lambda r, reply: s3_error(403, "AccessDenied") if reply.status == 404 or r.query else reply)
    assert_same(weightlift.load(SOURCE), model)


@pytest.mark.parametrize(
    "reply",
    [
        None,
        s3_error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-3"}),
        Reply(400, b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-3</Region></Error>"),
    ],
)
def test_the_buckets_region_is_learnt_once(aws, keys, model, reply):
    aws.region = "eu-west-3"
    aws.hook(lambda *_: reply, when=lambda request: signer(request)[1] != aws.region)
    assert_same(weightlift.load(SOURCE), model)
    assert [signer(request)[1] for request in aws.log].count("us-east-1") == 1


def test_the_region_comes_from_options_then_variables_then_the_profile(aws, keys, write, setenv):
    def first_region(**options):
        aws.reset()
        weightlift.open(SOURCE, storage_options=options).close()
        return signer(aws.log[0])[1]

    write("config", "[default]\nregion = in-profile\n")
    assert first_region() == "in-profile"
    setenv(DEFAULT_REGION="in-default")
    assert first_region() == "in-default"
    setenv(REGION="in-variable")
    assert (first_region(), first_region(region="in-option")) == ("in-variable", "in-option")


def test_requester_pays_is_sent_only_when_asked_for(aws, keys, model):
    aws.hook(lambda *_: s3_error(403, "AccessDenied"), when=lambda r: r.headers["x-amz-request-payer"] != "requester")
    with fails("access_denied", "requester_pays"):
        weightlift.load(SOURCE)
    assert_same(weightlift.load(SOURCE, storage_options={"requester_pays": True}), model)


@pytest.mark.parametrize(
    "config",
    [
        "[default]\nendpoint_url = {url}\n",
        "[default]\nendpoint_url = {closed}\nservices = mine\n[services mine]\ns3 =\n  endpoint_url = {url}\n",
    ],
)
def test_a_profile_may_name_the_endpoint(aws, keys, model, write, monkeypatch, config):
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
    write("config", config.format(url=aws.url, closed=f"http://127.0.0.1:{free_port()}"))
    assert_same(weightlift.load(SOURCE), model)


def test_a_blank_variable_hides_no_other(aws, keys, model, setenv):
    setenv(ENDPOINT_URL_S3="", ENDPOINT_URL=aws.url, PROFILE="", REGION="", SESSION_TOKEN="", CA_BUNDLE="")
    assert_same(weightlift.load(SOURCE), model)


def test_a_bucket_may_be_part_of_the_host(aws, keys, model, monkeypatch):
    def route(request, _):
        assert is_signed_well(request)
        request.target = request.target.replace(f"bucket.s3.localhost:{aws.port}", "s3/bucket")
        return FileServer.answer(aws, request)

    aws.hook(route)
    monkeypatch.setenv("ALL_PROXY", aws.url)
    options = {"endpoint_url": f"http://s3.localhost:{aws.port}", "addressing_style": "virtual"}
    assert_same(weightlift.load(SOURCE, storage_options=options), model)
    assert {request.headers["Host"] for request in aws.log} == {f"bucket.s3.localhost:{aws.port}"}


@pytest.mark.parametrize("place", ["option", "variable", "profile"])
def test_a_private_authority_is_trusted_only_when_named(serve, keys, model, tmp_path, write, setenv, place):
    authority = trustme.CA()
    bundle = write("ca.pem", authority.cert_pem.bytes().decode())
    setenv(ENDPOINT_URL=serve(Aws(tmp_path, authority.issue_cert("127.0.0.1"))).url)
    with fails("io", "not trusted", "AWS_CA_BUNDLE"):
        weightlift.load(SOURCE)
    if place == "variable":
        setenv(CA_BUNDLE=bundle)
    if place == "profile":
        write("config", "[default]\nca_bundle = ~/.aws/ca.pem\n")
    assert_same(weightlift.load(SOURCE, storage_options={"ca_bundle": bundle} if place == "option" else {}), model)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"secret_key": "a-secret"}, "secret_access_key"),
        ({"secret_access_key": "a-secret"}, "only one"),
        ({"access_key_id": "a\nb", "secret_access_key": "a-secret"}, "character"),
        ({"profile": "absent"}, "no AWS profile `absent`"),
        ({"region": "a/b"}, "not an AWS region"),
        ({"endpoint_url": "ftp://me:a-secret@127.0.0.1"}, "endpoint"),
        ({"addressing_style": "virtual"}, "addressing_style"),
        ({"anonymous": "maybe"}, "true or false"),
    ],
)
def test_a_wrong_option_is_named(aws, options, said):
    with fails("invalid_argument", said) as caught:
        weightlift.load(SOURCE, storage_options=options)
    assert_no_secret(caught.value)
    assert not aws.log


def test_credentials_come_from_options_then_variables_then_profiles(aws, write, setenv):
    def key_used(**options):
        aws.reset()
        weightlift.load(SOURCE, storage_options=options)
        return aws.keys_used()

    write("credentials", f"[default]\n{pair('DEFAULT')}[work]\n{pair('WORK')}")
    assert key_used() == {"DEFAULT"}
    setenv(PROFILE="work")
    assert key_used() == {"WORK"}
    setenv(SHARED_CREDENTIALS_FILE=write("other", f"[work]\n{pair('OTHER')}"))
    assert key_used() == {"OTHER"}
    setenv(ACCESS_KEY_ID="ENV\n", SECRET_ACCESS_KEY="ENV-secret\n")
    assert key_used() == {"ENV"}
    assert key_used(profile="work") == {"OTHER"}
    assert key_used(aws_access_key_id="GIVEN", aws_secret_access_key="GIVEN-secret") == {"GIVEN"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_profiles_saved_on_windows_are_read(aws, model, write, encoding):
    write("credentials", f"[default]\n{pair('DEFAULT')}".replace("\n", "\r\n"), encoding)
    assert_same(weightlift.load(SOURCE), model)


def test_a_broken_profile_is_named_and_not_quoted(aws, write):
    write("credentials", "[default]\naws_access_key_id = KEY\nKEY-secret\n")
    with fails("invalid_argument", ".aws/credentials", "line 3") as caught:
        weightlift.load(SOURCE)
    assert_no_secret(caught.value)


def sts(aws, request):
    action = dict(parse_qsl(request.body.decode()))["Action"]
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in aws.issue().items())
    result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
    return Reply(200, f"<{action}Response>{result}</{action}Response>".encode())


def assume_role(aws, service, setenv, write):
    setenv(ENDPOINT_URL_STS=service.url)
    write("config", f"[default]\nrole_arn = {ROLE}\nsource_profile = base\n[profile base]\n{pair('BASE')}")
    service.hook(lambda request, _: sts(aws, request), when=lambda request: signer(request)[0] == "BASE")


def web_identity(aws, service, setenv, write):
    setenv(ENDPOINT_URL_STS=service.url, ROLE_ARN=ROLE, WEB_IDENTITY_TOKEN_FILE=write("jwt", "jwt-token"))
    service.hook(lambda request, _: sts(aws, request), when=lambda request: b"=jwt-token" in request.body)


def web_identity_in_profile(aws, service, setenv, write):
    token = write("jwt", "jwt-token")
    write("config", f"[default]\nrole_arn = {ROLE}\nweb_identity_token_file = {token}\nendpoint_url = {service.url}\n")
    service.hook(lambda request, _: sts(aws, request), when=lambda request: b"=jwt-token" in request.body)


def container(aws, service, setenv, write):
    write("config", "[default]\nregion = us-east-1\n")
    setenv(CONTAINER_CREDENTIALS_FULL_URI=service.url, CONTAINER_AUTHORIZATION_TOKEN_FILE=write("pod", "pod-token"))
    service.hook(lambda *_: json_reply(aws.issue()), when=lambda r: r.headers["Authorization"] == "pod-token")


def sso(aws, service, setenv, write):
    def grant(*_):
        fields = {name[0].lower() + name[1:]: value for name, value in aws.issue().items()}
        return json_reply({"roleCredentials": {**fields, "expiration": int(time.time() + 3600) * 1000}})

    setenv(ENDPOINT_URL_SSO=service.url)
    session = f"[sso-session work]\nsso_region = us-east-1\nsso_start_url = {service.url}/start\n"
    write("config", f"[default]\nsso_session = work\nsso_account_id = 123456789012\nsso_role_name = reader\n{session}")
    saved = {"accessToken": "sso-token", "expiresAt": date_in(3600)}
    write(f"sso/cache/{hashlib.sha1(b'work').hexdigest()}.json", json.dumps(saved))
    service.hook(grant, when=lambda request: request.headers["x-amz-sso_bearer_token"] == "sso-token")


def instance(aws, service, setenv, write):
    def answer(request, _):
        if request.method == "PUT":
            return Reply(200, b"imds-token", {"x-aws-ec2-metadata-token-ttl-seconds": "21600"})
        assert request.headers["x-aws-ec2-metadata-token"] == "imds-token"
        if request.path.endswith("/reader"):
            return json_reply({"Code": "Success", **aws.issue()})
        return Reply(200, b"reader")

    setenv(EC2_METADATA_SERVICE_ENDPOINT=service.url, EC2_METADATA_DISABLED="false")
    service.hook(answer)


def process(aws, service, setenv, write):
    fetch = (
        f"import urllib.request as u; print(u.build_opener(u.ProxyHandler({{}})).open('{service.url}').read().decode())"
    )
    write("config", f"[default]\ncredential_process = {sys.executable} -I -S {write('fetch.py', fetch)}\n")
    service.hook(lambda *_: json_reply({"Version": 1, **aws.issue()}))


SERVICES = [assume_role, web_identity, web_identity_in_profile, container, sso]


@pytest.fixture
def provider(request, aws, serve, setenv, write):
    """Sets up the provider in the test's parameter, and returns the server behind it."""
    service = serve(Server())
    request.param(aws, service, setenv, write)
    return service


def providers(*kinds):
    return pytest.mark.parametrize("provider", kinds, indirect=True)


@providers(*SERVICES, instance, process)
def test_a_provider_is_asked_once_and_again_when_its_credentials_expire(aws, provider, model, proxy):
    with weightlift.open(SOURCE) as checkpoint:
        assert_same(checkpoint.load(), model)
        assert aws.keys_used() == set(aws.issued) == {"TEMPORARY0"}
        aws.expired.add("TEMPORARY0")
        assert_same(checkpoint.load(), model)
    assert aws.issued == ["TEMPORARY0", "TEMPORARY1"]
    assert not proxy.log


@providers(container)
def test_credentials_are_renewed_before_they_expire(aws, provider, model):
    provider.hook(lambda _, reply: json_reply({**json.loads(reply.body), "Expiration": date_in(2)}), times=1)
    with weightlift.open(SOURCE) as checkpoint:
        time.sleep(1.1)
        aws.reset()
        assert_same(checkpoint.load(), model)
    assert aws.keys_used() == {"TEMPORARY1"}


@providers(container)
def test_credentials_that_still_hold_outlast_a_failed_renewal(aws, provider, model):
    with weightlift.open(SOURCE) as checkpoint:
        provider.fail(500)
        aws.hook(lambda *_: s3_error(400, "ExpiredToken"), times=1)
        assert_same(checkpoint.load(), model)
    assert len(provider.log) > 1
    assert aws.keys_used() == {"TEMPORARY0"}


@providers(*SERVICES, process)
def test_a_provider_that_refuses_is_asked_once(aws, provider):
    provider.hook(lambda *_: Reply(403, b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>"))
    with fails("access_denied", "cannot get AWS credentials") as caught:
        weightlift.load(SOURCE)
    assert_no_secret(caught.value)
    assert (len(provider.log), aws.log) == (1, [])


@providers(*SERVICES, instance)
@pytest.mark.parametrize("status", [429, 503])
def test_a_providers_passing_fault_is_retried(aws, provider, model, status):
    provider.fail(status, times=2)
    assert_same(weightlift.load(SOURCE), model)


@providers(*SERVICES)
def test_a_provider_that_is_down_is_unavailable(aws, provider):
    provider.stop()
    with fails("unavailable", "cannot get AWS credentials", str(provider.port)):
        weightlift.load(SOURCE)


@providers(process, container)
def test_a_garbled_answer_is_not_quoted(aws, provider):
    provider.hook(lambda *_: Reply(200, b'{"Version": 1, "AccessKeyId": "KEY", "SecretAccessKey": KEY-secret}'))
    with fails("access_denied", "cannot get AWS credentials") as caught:
        weightlift.load(SOURCE)
    assert_no_secret(caught.value)


@providers(sso)
def test_an_expired_login_says_to_log_in(aws, provider, isolated):
    [saved] = (isolated / ".aws/sso/cache").iterdir()
    saved.write_text(json.dumps({"accessToken": "sso-token", "expiresAt": date_in(-60)}))
    with fails("access_denied", "aws sso login") as caught:
        weightlift.load(SOURCE)
    assert_no_secret(caught.value)


@providers(sso)
def test_a_login_that_can_be_refreshed_is(aws, provider, model, isolated, setenv):
    [saved] = (isolated / ".aws/sso/cache").iterdir()
    client = {"clientId": "id", "clientSecret": "client-secret", "registrationExpiresAt": date_in(3600)}
    saved.write_text(json.dumps({"accessToken": "old", "expiresAt": date_in(10), "refreshToken": "again", **client}))
    setenv(ENDPOINT_URL_SSO_OIDC=provider.url)
    fresh = json_reply({"accessToken": "sso-token", "expiresIn": 3600})
    provider.hook(lambda *_: fresh, when=lambda request: b'"again"' in request.body)
    assert_same(weightlift.load(SOURCE), model)


@providers(instance)
@pytest.mark.parametrize("absence", ["closed", "silent", "no role"])
def test_without_an_instance_role_a_public_bucket_loads(aws, provider, model, setenv, absence):
    aws.public = True
    if absence == "closed":
        provider.stop()
    elif absence == "silent":
        setenv(METADATA_SERVICE_TIMEOUT=0.2)
        provider.stall()
    else:
        provider.fail(404, when=lambda request: request.method == "GET")
    assert_same(weightlift.load(SOURCE), model)
    assert aws.keys_used() == {None}
    assert sum(request.method == "PUT" for request in provider.log) <= 1


@providers(instance)
def test_the_metadata_service_is_left_alone_when_it_is_turned_off(aws, provider, setenv):
    setenv(EC2_METADATA_DISABLED="true")
    with fails("access_denied", "no credentials"):
        weightlift.load(SOURCE)
    assert not provider.log


def test_an_expired_token_that_cannot_be_renewed_is_named(aws, keys):
    with weightlift.open(SOURCE) as checkpoint, fails("access_denied", "ExpiredToken", "log in again"):
        aws.expired.add("ENV")
        checkpoint.load()


def test_a_refusal_that_repeats_the_request_is_not_quoted(aws, keys, setenv):
    setenv(SESSION_TOKEN="ENV-token")
    echo = "<Error><Code>SignatureDoesNotMatch</Code><Message>{}</Message></Error>"
    aws.hook(lambda request, _: Reply(403, echo.format(request.headers).encode()))
    run = command("load", SOURCE)
    assert (run.returncode, "AWS_SECRET_ACCESS_KEY" in run.stderr) == (1, True)
    assert_no_secret(run.stdout + run.stderr)


@providers(web_identity)
def test_a_load_writes_nothing_to_disk(aws, provider, isolated, tmp_path, monkeypatch):
    def everything():
        paths = (path for folder in (isolated, tmp_path) for path in (folder, *folder.rglob("*")))
        return {path: path.stat().st_mtime_ns for path in paths}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = everything()
    assert len(weightlift.load(SOURCE)) == 6
    assert everything() == before
