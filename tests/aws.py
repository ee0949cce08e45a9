"""A stand-in for S3 that checks signatures."""

import re
import time
from datetime import datetime, timezone

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from servers import FileServer, s3_error


class Aws(FileServer):
    """S3 with signatures checked by botocore. Key `K` has the secret `K-secret`, and perhaps the token `K-token`."""

    service, token_header = "s3", "x-amz-security-token"

    def __init__(self, root, certificate=None):
        super().__init__(root, certificate)
        self.region, self.public, self.expired, self.issued = "us-east-1", False, set(), []

    def answer(self, request):
        key, region = signer(request)
        if key and region != self.region:
            return s3_error(400, "AuthorizationHeaderMalformed", {"x-amz-bucket-region": self.region})
        if key and not is_signed_well(request, self.service):
            return s3_error(403, "SignatureDoesNotMatch")
        if key in self.expired:
            return s3_error(400, "ExpiredToken")
        if key in self.issued and request.headers[self.token_header] != f"{key}-token":
            return s3_error(403, "InvalidAccessKeyId")
        return super().answer(request) if key or self.public else s3_error(403, "AccessDenied")

    def issue(self, lifetime=3600):
        """New temporary credentials, with each service's name for the token."""
        self.issued.append(key := f"TEMPORARY{len(self.issued)}")
        secrets = {"SecretAccessKey": f"{key}-secret", "SessionToken": f"{key}-token", "Token": f"{key}-token"}
        return {"AccessKeyId": key, **secrets, "Expiration": date_in(lifetime)}

    def keys_used(self):
        return {signer(request)[0] for request in self.log}


def date_in(seconds):
    return datetime.fromtimestamp(time.time() + seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def signer(request):
    """The key and the region that a request is signed with."""
    found = re.search(r"Credential=(\w+)/\d+/([\w-]+)/", request.headers.get("Authorization", ""))
    return found.groups() if found else (None, None)


def is_signed_well(request, service="s3"):
    key, region = signer(request)
    names, signature = re.search(r"SignedHeaders=(\S+), ?Signature=(\w+)", request.headers["Authorization"]).groups()
    url = request.target if "://" in request.target else f"http://{request.headers['Host']}{request.target}"
    copy = AWSRequest(request.method, url, {name: request.headers[name] for name in names.split(";")})
    copy.context["timestamp"] = request.headers["x-amz-date"]
    auth = S3SigV4Auth(Credentials(key, f"{key}-secret"), service, region)
    covers_all = all(name.lower() in names for name in request.headers if name.lower().startswith("x-amz-"))
    return covers_all and signature == auth.signature(auth.string_to_sign(copy, auth.canonical_request(copy)), copy)
