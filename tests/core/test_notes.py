import pytest

from colibri.core.errors import BadNote
from colibri.core.notes import (
    SigningKey,
    TreeHead,
    VerifierKey,
    encode_base64,
    normalize_note,
    open_checkpoint,
    open_note,
    parse_checkpoint,
    sign_checkpoint,
)

KEY = SigningKey("colibri/test", bytes(range(32)))
ROOT = bytes(range(32))
NOTE = sign_checkpoint(12, ROOT, KEY)


def test_note_vectors(vectors):
    notes = vectors("signed_note")["notes"]
    assert len(notes) == 3
    for case in notes:
        key = VerifierKey.parse(case["vkey"])
        assert str(key) == case["vkey"]
        assert open_note(case["note"], [key]) == case["note"].split("\n\n")[0] + "\n"
        with pytest.raises(BadNote):
            open_note("x" + case["note"], [key])


def test_a_checkpoint_opens_only_with_its_key():
    assert open_checkpoint(NOTE, [KEY.verifier]) == TreeHead("colibri/test", 12, ROOT)
    for keys in ([], [SigningKey("colibri/test").verifier]):
        with pytest.raises(BadNote, match="no signature"):
            open_checkpoint(NOTE, keys)


def test_any_changed_or_removed_character_is_rejected():
    for i, char in enumerate(NOTE):
        for other in ("", chr(ord(char) ^ 1), char + "\r", char + " "):
            with pytest.raises(BadNote):
                open_checkpoint(NOTE[:i] + other + NOTE[i + 1 :], [KEY.verifier])


@pytest.mark.parametrize("size", ["012", "+12", "1_2", " 12", "\u0661\u0662", "-1", "", "9" * 5000])
def test_non_canonical_size_is_rejected(size):
    with pytest.raises(BadNote):
        parse_checkpoint(f"origin\n{size}\n{encode_base64(ROOT)}\n")


@pytest.mark.parametrize("root", ["AAAA", "A" * 43, "A" * 42 + "B=", "-" * 43 + "=", "é"])
def test_non_canonical_root_is_rejected(root):
    with pytest.raises(BadNote):
        parse_checkpoint(f"origin\n1\n{root}\n")


def test_extension_lines_are_ignored():
    assert parse_checkpoint(f"o\n1\n{encode_base64(ROOT)}\nmore\n").size == 1


def test_normalize_note_undoes_editor_changes():
    assert normalize_note("\ufeff\r\n" + NOTE.replace("\n", "\r\n") + "\r\n") == NOTE
    assert normalize_note(NOTE.rstrip()) == NOTE


def test_keys_round_trip_and_errors_omit_the_private_key():
    assert SigningKey.parse(KEY.format_private_key()).verifier == VerifierKey.parse(
        str(KEY.verifier)
    )
    with pytest.raises(BadNote) as error:
        SigningKey.parse(KEY.format_private_key()[:-1])
    assert KEY.format_private_key()[-20:-1] not in str(error.value)
    for text in ("", "a+b+c", "x" + str(KEY.verifier), KEY.format_private_key()):
        with pytest.raises(BadNote) as error:
            VerifierKey.parse(text)
        assert KEY.format_private_key()[-20:] not in str(error.value)
