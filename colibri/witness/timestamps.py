"""RFC 3161 timestamps of checkpoints. The timestamped data is the whole signed note."""

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from rfc3161_client import (
    HashAlgorithm,
    TimestampRequestBuilder,
    VerifierBuilder,
    decode_timestamp_response,
)

from colibri.core.errors import BadNote, InvalidParams
from colibri.core.notes import decode_base64
from colibri.witness.cosignatures import Cosigned


class TimestampAuthority:
    """The root certificates that one authority's tokens must chain to."""

    def __init__(self, pem: str) -> None:
        try:
            self._roots = x509.load_pem_x509_certificates(pem.encode(errors="replace"))
            subject = self._roots[0].subject.rfc4514_string()
        except (ValueError, x509.InvalidVersion):
            raise InvalidParams(
                "tsa_root must contain the authority's root certificate as PEM text, from "
                "-----BEGIN CERTIFICATE----- to -----END CERTIFICATE-----."
            ) from None
        self.description = f"timestamp authority {subject}"

    def format_roots(self) -> str:
        """Return the certificates as PEM, without the private keys or comments of the input."""
        return "".join(root.public_bytes(Encoding.PEM).decode() for root in self._roots)

    def verify_time_ms(self, cosigned: Cosigned, nonce: int | None = None) -> int:
        """Return the time of the token of `cosigned`; raise BadNote unless the token is valid."""
        if cosigned.token is None:
            raise BadNote("The checkpoint has no timestamp token.")
        try:
            response = decode_timestamp_response(decode_base64(cosigned.token))
            verifier = VerifierBuilder(roots=[*self._roots], nonce=nonce).build()
            verifier.verify_message(response, cosigned.checkpoint.encode())
            return int(1000 * response.tst_info.gen_time.timestamp())
        except BaseException as error:
            # A malformed token can panic the library's Rust code, which raises no Exception.
            if not (isinstance(error, Exception) or type(error).__name__ == "PanicException"):
                raise
            raise BadNote(f"The timestamp token is invalid ({error!s:.200}).") from None


def build_timestamp_request(note: str) -> tuple[bytes, int | None]:
    """Return the DER of a TimeStampReq for `note`, and its nonce."""
    request = TimestampRequestBuilder(note.encode(), HashAlgorithm.SHA256).build()
    return request.as_bytes(), request.nonce
