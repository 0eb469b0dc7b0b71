"""Browsing a bundle without its store."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn, Unpack

from colibri.api.browsing import LogBrowser, StoreLocation
from colibri.api.log import Log, open_log
from colibri.api.runtime import run_job_in_thread, run_to_completion
from colibri.api.verification_status import CompletedVerification
from colibri.bundles.encryption import run_on_plaintext
from colibri.bundles.format import BundleScope
from colibri.bundles.proofs import TrustRoot
from colibri.bundles.report import BundleReport
from colibri.bundles.unpack import locate_unpacked_store, unpack_bundle
from colibri.core.errors import NotFound
from colibri.core.findings import Progress, Report
from colibri.core.times import format_timestamp, get_time_ms
from colibri.projections.contents import Omissions
from colibri.projections.reader import LogReader
from colibri.store.files import FilePath
from colibri.witness.policy import WitnessOptions


class BundleBrowser(LogBrowser):
    """Checked reads of a valid bundle that was unpacked into `log`."""

    def __init__(self, log: Log, path: FilePath, report: BundleReport, key: str) -> None:
        super().__init__(log, key=key)
        self.bundle, self.store_name, self.location = report, str(path), StoreLocation()
        self.reads_files = False
        self._verification = CompletedVerification(
            Report(
                valid=True,
                record_count=report.record_count,
                broken_count=0,
                event_count=report.size or 0,
                anchored_size=report.size or 0,
                erased_count=report.erased_count,
                unchecked_count=0,
                finding_count=0,
                findings=[],
                notices=report.notices,
                duration_ms=0,
            ),
            format_timestamp(get_time_ms()),
            bytes.fromhex(report.root_hash or ""),
        )

    async def stream_verification(self) -> AsyncGenerator[Progress | CompletedVerification, None]:
        """Yield the bundle's result. A store's verifier would report the omitted events."""
        yield self._verification

    async def open_report(self, *arguments: object) -> NoReturn:
        raise NotFound("A report is made from a store, and this viewer shows a bundle.")


@asynccontextmanager
async def open_bundle(
    path: FilePath,
    *,
    key: str | None,
    checkpoint: str | None = None,
    identity: FilePath | None = None,
    on_progress: Callable[[Progress], object] = lambda progress: None,
    **options: Unpack[WitnessOptions],
) -> AsyncIterator[BundleBrowser | BundleReport]:
    """Yield a browser over the bundle at `path`, or the report if the bundle is invalid.

    The events are kept in a temporary directory, which is removed on exit.
    """

    def report_progress(update: object) -> None:
        if isinstance(update, Progress):
            on_progress(update)

    trust_root = TrustRoot(key, checkpoint, **options)
    with TemporaryDirectory(prefix="colibri-bundle-") as directory:
        unpack = partial(unpack_bundle, directory=Path(directory), trust_root=trust_root)
        job = run_job_in_thread(run_on_plaintext(unpack, path, identity))
        report = await run_to_completion(job, BundleReport, report_progress)
        if not report.valid:
            yield report
            return
        store = locate_unpacked_store(Path(directory))
        async with open_log(store.address, anchor_dir=store.anchor_dir, read_only=True) as log:
            await log.runtime.run_on_reader(_declare_omissions, report.scope or BundleScope())
            yield BundleBrowser(log, path, report, str(trust_root.key))


def _declare_omissions(reader: LogReader, scope: BundleScope) -> None:
    reader.shared[Omissions] = Omissions(
        has_gaps=not scope.is_whole_store,
        withholds_all=scope.no_content,
        withheld_ids=frozenset(scope.withheld),
    )
