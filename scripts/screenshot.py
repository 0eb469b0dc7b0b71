"""Regenerate docs/viewer.png: the demo's trail in the viewer. It needs Chromium on PATH."""

import asyncio
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import colibri  # noqa: E402
from colibri.api.sample_project import SESSION_ID, record_sample_project  # noqa: E402
from tests.support.viewer import find_chromium, launch_chromium, run_viewer  # noqa: E402


async def record_store(db: Path) -> None:
    async with colibri.open_log(db) as log:
        await record_sample_project(log, db.with_name("shop"))


def main() -> None:
    if not find_chromium():
        sys.exit("Install Chromium, so that `chromium` is on PATH.")
    target = ROOT / "docs" / "viewer.png"
    with tempfile.TemporaryDirectory(prefix="demo-") as directory:
        asyncio.run(record_store(db := Path(directory) / "trail.db"))
        with run_viewer(db) as site, launch_chromium() as browser:
            page = browser.new_page(viewport={"width": 960, "height": 1000})
            page.goto(f"{site.address}session?id={SESSION_ID}")
            page.wait_for_selector("#live[data-state=Live]")
            last = page.locator(".row.message").bounding_box()
            height = last["y"] + last["height"] + 6
            page.screenshot(path=target, clip={"x": 0, "y": 0, "width": 960, "height": height})
    print(f"Wrote {target} ({target.stat().st_size // 1000} kB).")


if __name__ == "__main__":
    main()
