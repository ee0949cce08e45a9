"""What GCS and Azure refuse in ways that their emulators lack, and which of two secrets is used."""

import pytest
from servers import Reply, Server, json_reply
from support import fails

import weightlift


def azure_error(status, code):
    return Reply(status, headers={"x-ms-error-code": code})


def gcs_error(status, reason):
    return json_reply({"error": {"errors": [{"reason": reason}]}}, status)


@pytest.fixture
def server(serve):
    return serve(Server())


@pytest.mark.parametrize(
    ("scheme", "reply", "code", "said"),
    [
        ("az", azure_error(412, "LeaseIdMissing"), "access_denied", "holds a lease"),
        ("az", azure_error(409, "BlobUsesCustomerSpecifiedEncryption"), "unsupported", "customer-provided key"),
        ("az", azure_error(401, "NoAuthenticationInformation"), "access_denied", "`anonymous` out"),
        ("gs", gcs_error(412, "orgPolicyConstraintFailed"), "access_denied", "policy of the organisation"),
        ("gs", gcs_error(400, "resourceIsEncryptedWithCustomerEncryptionKey"), "unsupported", "customer-supplied key"),
        ("gs", gcs_error(401, "required"), "access_denied", "`anonymous` out"),
    ],
)
def test_a_refusal_names_its_cause(server, scheme, reply, code, said):
    server.hook(lambda *_: reply)
    with fails(code, said):
        weightlift.open(f"{scheme}://models/m", storage_options={"endpoint_url": server.url, "anonymous": True})


@pytest.mark.parametrize(("more", "is_by_key"), [("AccountName=ours", True), ("", False)])
def test_a_connection_string_with_a_key_and_a_sas_is_read_as_azures_library_does(server, more, is_by_key):
    from azure.storage.blob import BlobServiceClient

    text = f"BlobEndpoint={server.url}/ours;AccountKey=a2V5;SharedAccessSignature=sv=1&sig=a;{more}"
    assert hasattr(BlobServiceClient.from_connection_string(text).credential, "account_key") == is_by_key
    with pytest.raises(weightlift.Error):
        weightlift.open("az://models/m", storage_options={"connection_string": text})
    used = {("Authorization" in request.headers, "sig" in request.query) for request in server.log}
    assert used == {(is_by_key, not is_by_key)}
