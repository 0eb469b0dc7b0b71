"""Self-signed certificates for `localhost`."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_certificate(directory, remaining_days=1):
    """Write chain.pem and key.pem, and return their paths."""
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name, now = x509.Name.from_rfc4514_string("CN=localhost"), datetime.now(UTC)
    validity = now - timedelta(9), now + timedelta(remaining_days)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, *validity)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    (directory / "chain.pem").write_bytes(certificate.public_bytes(pem))
    (directory / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return directory / "chain.pem", directory / "key.pem"
