"""The manual's examples run, its links resolve, and its test vector is correct."""

import base64
import json
import re
import subprocess
import sys
from hashlib import sha256

import click
import msgspec
import pytest
import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

import colibri
from colibri.cli.app import cli
from colibri.cli.catalog import COMMANDS
from colibri.core import entries
from scripts import cli_reference
from tests.support.processes import ROOT

PAGES = {page: page.read_text("utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page], re.DOTALL | re.MULTILINE)


def list_section_anchors(page):
    titles = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page",
    sorted(page for page in PAGES if find_code_blocks(page, "python")),
    ids=lambda page: page.name,
)
def test_the_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(
        "\n".join(find_code_blocks(page, "python")), encoding="utf-8"
    )
    command = [sys.executable, "-W", "error", "example.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_links_resolve_and_the_readme_lists_every_page():
    for page, text in PAGES.items():
        for target, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            assert not section or section in list_section_anchors(path), (page, target, section)
        assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[ROOT / "README.md"]


def test_every_command_and_option_that_a_page_shows_exists():
    root, seen = click.Context(cli, info_name="colibri"), 0
    for page, text in PAGES.items():
        for name, rest in re.findall(r"(?:^|`|\$ )colibri ([a-z][\w-]*)([^`#|\n]*)", text, re.M):
            if name == "bundle":  # the first line of a bundle's statement
                continue
            assert name in COMMANDS, (page, name)
            commands = [ctx.command for ctx in cli_reference.iter_contexts(root, name)]
            defined = {option for c in commands for param in c.params for option in param.opts}
            documented = set(re.findall(r" (--?[a-z][\w-]*)", rest.partition(" -- ")[0]))
            assert documented <= defined | {"--help"}, (page, name, rest)
            seen += len(documented)
    assert seen > 50


def test_python_page_lists_every_public_name():
    text = PAGES[ROOT / "docs/python.md"]
    methods = [name for name in dir(colibri.Log) if not name.startswith("_")]
    assert [name for name in (*colibri.__all__, *methods) if f"`{name}" not in text] == []


def test_the_format_page_has_every_field_of_every_kind():
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", PAGES[ROOT / "docs/format.md"], re.MULTILINE)
    for kind, name in zip(entries.WRITTEN_KINDS, entries.KINDS, strict=True):
        listed = next(fields for names, fields in rows if f"`{name}`" in names)
        own = {field.name for field in msgspec.structs.fields(kind)[3:]}
        assert set(re.findall(r"`(\w+)\??`", listed)) == own


def test_independent_verifier_reproduces_the_test_vector():
    """By the page alone, with none of Colibri's code until the last line."""

    def compute_root(leaves):
        if len(leaves) == 1:
            return leaves[0]
        half = 1 << (len(leaves) - 1).bit_length() - 1
        return sha256(b"\x01" + compute_root(leaves[:half]) + compute_root(leaves[half:])).digest()

    page = ROOT / "docs/format.md"
    lines, (key, note) = (
        find_code_blocks(page, "jsonl")[0].encode().splitlines(),
        find_code_blocks(page, "text"),
    )
    log = [json.loads(line) for line in lines]
    assert [rfc8785.dumps(entry) for entry in log] == lines
    leaves = [sha256(b"\x00" + line).digest() for line in lines]
    name, key_id, public = key.strip().split("+", 2)
    text, signature = note.split("\n\n")
    blob, public = base64.b64decode(signature.split()[2]), base64.b64decode(public)
    assert blob[:4].hex() == key_id == sha256(f"{name}\n".encode() + public).hexdigest()[:8]
    Ed25519PublicKey.from_public_bytes(public[1:]).verify(blob[4:], f"{text}\n".encode())
    assert text == f"{name}\n{len(log)}\n{base64.b64encode(compute_root(leaves)).decode()}"
    hashed = {field: log[2][field] for field in ("id", "prev_hash", "task_id", "timestamp", "type")}
    assert sha256(rfc8785.dumps({**hashed, "content": "hello"})).hexdigest() == log[2]["hash"]
    assert sha256(b"".join(sorted(leaves[2:4]))).hexdigest() == log[4]["root_hash"]
    assert leaves[2].hex() in PAGES[page]
    assert {entries.decode_entry(*event).kind for event in enumerate(lines)} == set(entries.KINDS)
