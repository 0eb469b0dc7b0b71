"""The report: one HTML file with every record of a task or session and its verification result."""

import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Unpack

from markupsafe import Markup
from msgspec.structs import asdict

import colibri
from colibri.api.browsing import LogBrowser, ReportData, ReportResult, StoreLocation, Subject
from colibri.api.log import Log
from colibri.api.results import WitnessOptions
from colibri.core.findings import Progress
from colibri.viewer.rendering import get_environment, read_asset


async def write_report(
    log: Log,
    kind: str,
    id: str,
    path: Path,
    *,
    on_progress: Callable[[Progress], object] = lambda progress: None,
    checkpoint: str | None = None,
    key: str | None = None,
    allow_offline_archives: bool = False,
    **options: Unpack[WitnessOptions],
) -> ReportResult:
    """Write the report of the `task` or `session` (`kind`) named `id` to `path`, atomically."""
    browser = LogBrowser(
        log,
        checkpoint=checkpoint,
        key=key,
        allow_offline_archives=allow_offline_archives,
        **options,
    )
    render = partial(render_report, browser.location)
    return await browser.save_report(Subject(kind, id), render, path, on_progress)


def render_report(location: StoreLocation, data: ReportData) -> Iterator[str]:
    subject, style = data.subject, read_asset("style.css")
    template = get_environment(location).get_template("report.html")
    return template.generate(
        **asdict(data),
        style=Markup(style),
        style_hash=b64encode(sha256(style.encode()).digest()).decode(),
        bundle_name=f"{make_file_stem(subject)}.jsonl",
        key=getattr(data.verification.report, "verifier_key", None) or "KEY",
        version=colibri.__version__,
    )


def make_file_stem(subject: Subject) -> str:
    """Return a file name stem that is safe in a path, header or shell for any `subject.id`."""
    return "-".join([subject.kind, *re.findall("[A-Za-z0-9]+", subject.id)])[:80]
