"""The server's TLS certificate, which can be replaced while the server runs."""

import logging
import ssl
import time
from pathlib import Path

from cryptography import x509

from colibri.core.errors import InvalidParams
from colibri.core.times import format_timestamp

logger = logging.getLogger("colibri.server")


class ServerCertificate:
    """Raises InvalidParams unless the files are a certificate chain and its key."""

    def __init__(self, certificate_path: str, key_path: str | None) -> None:
        self._certificate_path, self._key_path = certificate_path, key_path
        self._current_context, self.expires_at = self._load_context()
        self.listener_context = self._current_context
        # A failed `load_cert_chain` corrupts its context, so a reload creates another one.
        self.listener_context.sni_callback = self._select_context

    def reload_files(self) -> None:
        """Use the files' current contents for new connections, or log why they are unusable."""
        try:
            context, expires_at = self._load_context()
            if expires_at <= time.time():
                raise InvalidParams(f"It expired at {format_timestamp(expires_at * 1000)}.")
        except InvalidParams as error:
            logger.error(
                "Cannot reload %s; the previous certificate stays in use. %s",
                self._certificate_path,
                error,
            )
            return
        self._current_context, self.expires_at = context, expires_at
        logger.info("Reloaded %s.", self._certificate_path)

    def _select_context(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._current_context

    def _load_context(self) -> tuple[ssl.SSLContext, int]:
        """Return a new context, and the Unix time at which its certificate expires."""
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._certificate_path, self._key_path, password="")
            certificate = x509.load_pem_x509_certificate(Path(self._certificate_path).read_bytes())
        except (OSError, ValueError) as error:
            reason = getattr(error, "reason", None) or getattr(error, "strerror", None) or error
            raise InvalidParams(
                "--tls-cert and --tls-key must be a certificate and its unencrypted key, as PEM "
                f"in ASCII or UTF-8 ({reason})."
            ) from None
        return context, int(certificate.not_valid_after_utc.timestamp())
