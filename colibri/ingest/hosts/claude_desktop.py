"""Claude Desktop."""

import os
from pathlib import Path

from colibri.ingest.hosts import Host, get_config_directory


class ClaudeDesktop(Host):
    name = "claude-desktop"
    token_reference = None

    def locate_settings(self, settings: Path | None) -> tuple[Path, None]:
        return settings or _locate_user_settings(), None


def _locate_user_settings() -> Path:
    """Return the file that the application reads. An MSIX package prefers its private copy."""
    default = get_config_directory("Claude") / "claude_desktop_config.json"
    if not (local_data := os.environ.get("LOCALAPPDATA")):
        return default
    directories = sorted(Path(local_data).glob("Packages/Claude_*/LocalCache/Roaming"))
    candidates = [*(directory / "Claude" / default.name for directory in directories), default]
    return next((path for path in candidates if path.exists()), candidates[0])


HOST = ClaudeDesktop
