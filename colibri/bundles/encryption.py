"""Streaming encryption of backups and bundles in the age format."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, TypeVar

import pyrage

from colibri.core.errors import ColibriError, InvalidParams
from colibri.store.files import FilePath, open_private_file, resolve_path, translate_file_errors
from colibri.store.user_files import is_encrypted, resolve_input_file

T = TypeVar("T")
Recipient = Any
Identity = Any
_MAX_IDENTITY_CHARS = 1 << 20


def parse_recipients(texts: Iterable[str]) -> list[Recipient]:
    """Parse age or SSH public keys. An error never repeats the value, which may be a secret key."""
    recipients = []
    for index, text in enumerate([texts] if isinstance(texts, str) else texts, 1):
        text = text.strip()
        module = pyrage.ssh if text.startswith("ssh-") else pyrage.x25519
        try:
            recipients.append(module.Recipient.from_str(text))
        except (pyrage.RecipientError, UnicodeError):
            raise InvalidParams(
                f"Recipient {index} is not a public key. Pass the age1… value that `age-keygen -y "
                "KEY_FILE` prints, or an ssh-ed25519 or ssh-rsa public key."
            ) from None
    return recipients


def read_identities(path: FilePath) -> list[Identity]:
    """Read the output of `age-keygen`, or an SSH private key without a passphrase."""
    if os.fspath(path).upper().startswith("AGE-SECRET-KEY-"):
        raise InvalidParams("identity must be the path of a key file, not the key itself.")
    file = resolve_input_file(path)
    with (
        translate_file_errors(f"read {file}"),
        open(file, encoding="utf-8-sig", errors="replace") as stream,
    ):
        text = stream.read(_MAX_IDENTITY_CHARS)
    lines = [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]
    error = InvalidParams(
        f"{file} is not an identity. Pass a UTF-8 file from `age-keygen`, or an SSH private key; "
        "neither may have a passphrase."
    )
    if not lines:
        raise error
    try:
        if lines[0].startswith("-----BEGIN"):
            return [pyrage.ssh.Identity.from_buffer("\n".join([*lines, ""]).encode())]
        return [pyrage.x25519.Identity.from_str(line) for line in lines]
    except pyrage.IdentityError:
        raise error from None


@contextmanager
def open_encrypting_writer(file: IO[bytes], recipients: Sequence[Recipient]) -> Iterator[IO[bytes]]:
    """Yield a stream whose bytes are encrypted into `file`, or `file` if `recipients` is empty."""
    if not recipients:
        yield file
        return
    pipe_reader, pipe_writer = _open_pipe()

    def encrypt_pipe() -> None:
        with pipe_reader:
            _transform_stream(pyrage.encrypt_io, pipe_reader, file, recipients)

    with _run_in_thread(encrypt_pipe), pipe_writer:
        yield pipe_writer


@contextmanager
def open_decrypting_reader(file: Path, identity: FilePath) -> Iterator[IO[bytes]]:
    """Yield the plaintext of `file`. It is authenticated only when the block exits normally."""
    identities = read_identities(identity)
    pipe_reader, pipe_writer = _open_pipe()

    def decrypt_into_pipe() -> None:
        with pipe_writer:
            _decrypt_file(file, pipe_writer, identities)

    with _run_in_thread(decrypt_into_pipe), pipe_reader:
        yield pipe_reader
        while pipe_reader.read(1 << 20):  # the last chunk proves that the file is complete
            pass


def run_on_plaintext(
    job: Callable[[Path], Iterator[T]], path: FilePath, identity: FilePath | None
) -> Generator[T, None, None]:
    """Run `job` on `path`, or if that is encrypted, on a private temporary copy in plaintext."""
    if not is_encrypted(file := resolve_input_file(path)):
        yield from job(file)
        return
    if identity is None:
        raise InvalidParams(f"{file} is encrypted; pass its recipient's key file as --identity.")
    identities = read_identities(identity)
    with TemporaryDirectory(prefix="colibri-plaintext-") as directory:
        plaintext = resolve_path(directory) / "plaintext"
        with (
            translate_file_errors(f"decrypt {file} into {directory}"),
            open(plaintext, "xb", opener=open_private_file) as output,
        ):
            _decrypt_file(file, output, identities)
        try:
            yield from job(plaintext)
        except ColibriError as error:  # name the caller's file, not the temporary copy
            error.args = (error.args[0].replace(str(plaintext), str(file)), *error.args[1:])
            raise


def _decrypt_file(file: Path, output: IO[bytes], identities: Sequence[Identity]) -> None:
    with open(file, "rb") as source:
        try:
            _transform_stream(pyrage.decrypt_io, source, output, identities)
        except (pyrage.DecryptError, OSError) as error:
            if getattr(error, "errno", None):  # pyrage's errors about the ciphertext have none
                raise
            is_mismatch = "No matching keys" in str(error)
            cause = "is for another identity" if is_mismatch else "is truncated or was modified"
            raise InvalidParams(f"Cannot decrypt {file}: it {cause} ({error}).") from None


def _transform_stream(
    transform: Callable[..., None], source: IO[bytes], target: IO[bytes], keys: Sequence[Any]
) -> None:
    writer = _ErrorRecordingWriter(target)
    try:
        transform(source, writer, keys)
    finally:
        if writer.error:
            raise writer.error


class _ErrorRecordingWriter:
    """Keep the first write error, because pyrage discards an error from its final write."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            return self._file.write(data)
        except OSError as error:
            self.error = self.error or error
            raise

    def flush(self) -> None:
        """Do nothing: the file's owner flushes it and reports the errors."""


def _open_pipe() -> tuple[IO[bytes], IO[bytes]]:
    read_descriptor, write_descriptor = os.pipe()
    return open(read_descriptor, "rb"), open(write_descriptor, "wb")


@contextmanager
def _run_in_thread(function: Callable[[], None]) -> Iterator[None]:
    """Run `function`, which uses the other end of a pipe, on a thread; raise the root cause."""
    with ThreadPoolExecutor(1, "colibri-age") as executor:
        future = executor.submit(function)
        try:
            yield
        except Exception:
            if (error := future.exception()) and not isinstance(error, BrokenPipeError):
                raise error from None
            raise
        future.result()
