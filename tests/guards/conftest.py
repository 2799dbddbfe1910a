import contextlib
import datetime
import os

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.guards.harness import file_server, running


@pytest.fixture(autouse=True)
def no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith("GALLEY_") or name == "VLLM_API_KEY":
            monkeypatch.delenv(name)


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(running(*flags))


@pytest.fixture
def site():
    with file_server() as server:
        yield server


@pytest.fixture
def pem(tmp_path):
    """A key and its self-signed certificate for files.test."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=files.test"), datetime.timedelta(1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("files.test")]), False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    (tmp_path / "pem").write_bytes(secret + certificate.public_bytes(pem))
    return tmp_path / "pem"
