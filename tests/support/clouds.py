"""The clouds on loopback: token endpoints for their real libraries, and botocore as the judge of what AWS is sent."""

import base64
import functools
import json
import os
import re
import shutil
import sys
import time
from datetime import UTC, datetime
from urllib.parse import unquote

import pytest

from rawproxy.net.dns import Resolver
from tests.support import loopback
from tests.support.vendor import Vendor, whole

LIFE_S = 3600
WORKLOAD_TOKEN = "eyJhbGciOiJSUzI1NiJ9.TheWorkloadsOwnToken0123456789.c2ln"


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path):
    """Blocks any connection or lookup beyond loopback, and fails the test for it.

    The fixture's value is the environment that gives a child process the same guard.
    """
    report = tmp_path / "strays"
    folder = tmp_path / "guard"
    monkeypatch.setenv(loopback.REPORT, str(report))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(Resolver, "resolve", loopback.audited(Resolver.resolve))
    folder.mkdir()
    shutil.copy(loopback.__file__, folder / "sitecustomize.py")
    yield {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    assert not report.exists(), report.read_text()


class TokenEndpoint(Vendor):
    """Hands out numbered credentials. `before` may hold a Gate, and `failure` a script to play instead."""

    def __init__(self, kind, folder, authority):
        super().__init__(tls=authority.server() if kind == "aks" else None)
        self.kind = kind
        self.skipped_s = 0  # How far the gateway's clock is ahead.
        self.before = self.failure = None
        (folder / "workload-token").write_text(WORKLOAD_TOKEN)
        self.environ = self._environ(folder, authority)
        self.plays([self._answer])

    def clock(self):
        return time.time() + self.skipped_s

    @staticmethod
    def token(number):
        return f"ShortLivedToken{number}of/the+cloud0123456789"

    @staticmethod
    def secret_key(number):
        return f"SecretKey{number}/that+signs0123456789"

    def _environ(self, folder, authority):
        token_file = str(folder / "workload-token")
        if self.kind == "pod-identity":
            return {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": self.url,
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token_file,
            }
        if self.kind == "irsa":
            role = "arn:aws:iam::000000000000:role/rawproxy"
            return {"AWS_ROLE_ARN": role, "AWS_WEB_IDENTITY_TOKEN_FILE": token_file, "AWS_ENDPOINT_URL_STS": self.url}
        if self.kind == "aks":
            return {
                "AZURE_TOKEN_CREDENTIALS": "WorkloadIdentityCredential",
                "AZURE_AUTHORITY_HOST": self.url,
                "AZURE_TENANT_ID": "tenant",
                "AZURE_CLIENT_ID": "client",
                "AZURE_FEDERATED_TOKEN_FILE": token_file,
                "REQUESTS_CA_BUNDLE": str(authority.file),
            }
        federation = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/p",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": self.url,
            "credential_source": {"file": token_file},
            "quota_project_id": "billed",
        }
        account = {"type": "service_account", "client_email": "a@example.com", "token_uri": self.url}
        info = federation if self.kind == "federation" else account | {"private_key": _rsa_key()}
        (folder / "google.json").write_text(json.dumps(info))
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(folder / "google.json")}

    def _answer(self, peer):
        number = len(self.requests)
        if self.before:
            self.before(peer)
        peer.send(b"".join(self.failure or self._credential(number)))

    def _credential(self, number):
        expiry = datetime.fromtimestamp(self.clock() + LIFE_S, UTC).isoformat()
        keys = {"AccessKeyId": f"ASIAKEY{number}", "SecretAccessKey": self.secret_key(number), "Expiration": expiry}
        if self.kind == "pod-identity":
            return whole(keys | {"Token": self.token(number)})
        if self.kind == "irsa":
            keys["SessionToken"] = self.token(number)
            xml = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
            for tag in "Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse":
                xml = f"<{tag}>{xml}</{tag}>"
            return whole(xml.encode(), content_type="text/xml")
        return whole(
            {"access_token": self.token(number), "token_type": "Bearer", "expires_in": LIFE_S + self.skipped_s}
        )


@functools.cache
def _rsa_key():
    import trustme

    return trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()


def botocore_authorization(request, secret_key, region):
    """The Authorization header that botocore's signer gives a request as it was received."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    access_key, names = re.search("Credential=(.*?)/.*SignedHeaders=(.*?),", request.headers["authorization"]).groups()
    assert {name for name in request.headers if name.startswith("x-amz-")} | {"host"} <= set(names.split(";"))
    headers = {name: request.headers[name] for name in names.split(";")}
    theirs = AWSRequest("POST", f"http://{headers['host']}{request.target}", headers, request.body)
    theirs.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials(access_key, secret_key), "bedrock", region)
    signature = signer.signature(signer.string_to_sign(theirs, signer.canonical_request(theirs)), theirs)
    signer._inject_signature_to_request(theirs, signature)
    return theirs.headers["Authorization"]


@functools.cache
def _service_model():
    from botocore.session import Session

    return Session().get_service_model("bedrock-runtime")


def check_converse(path, body):
    """Asserts what botocore's service model says of a request, with the enums and patterns that botocore lets pass."""
    from botocore.validate import validate_parameters

    _, _, model, method = path.split("/")
    operation = _service_model().operation_model({"converse": "Converse", "converse-stream": "ConverseStream"}[method])
    parameters = body | {"modelId": unquote(model)}
    validate_parameters(parameters, operation.input_shape)
    _check_values(parameters, operation.input_shape)
    roles = [message["role"] for message in body["messages"]]
    assert roles == [("user", "assistant")[at % 2] for at in range(len(roles))]


def _check_values(value, shape):
    if shape.type_name == "structure" and not shape.is_document_type:
        for name, member in value.items():
            _check_values(member, shape.members[name])
    elif shape.type_name == "list":
        for item in value:
            _check_values(item, shape.member)
    elif shape.type_name == "blob":
        base64.b64decode(value, validate=True)
    elif shape.type_name == "string":
        assert value in (shape.enum or [value]), shape.name
        assert re.fullmatch(shape.metadata.get("pattern", "(?s).*"), value), (shape.name, value)
    if "max" in shape.metadata:
        assert (value if isinstance(value, int | float) else len(value)) <= shape.metadata["max"], shape.name
