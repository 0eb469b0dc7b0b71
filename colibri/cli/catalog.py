"""The module and help summary of each command, so that `colibri --help` imports none of them."""

READ_SECTION = "Read"

SECTIONS: dict[str, dict[str, tuple[str, str]]] = {
    "Start": {
        "demo": ("demo", "Run a demonstration in a temporary store"),
        "serve": ("server", "Run the MCP server, on stdio or HTTP"),
        "record": ("records", "Append a thought to a task"),
    },
    READ_SECTION: {
        "summary": ("activity", "Summarise each session: files, failures, flags and cost"),
        "usage": ("activity", "Show tokens and cost by day, model, project, session or agent"),
        "log": ("records", "List thoughts and actions, or follow them live"),
        "search": ("records", "Search the content of records"),
        "show": ("records", "Print one record in full"),
        "why": ("history", "Show the prompt behind a line, a file or a commit"),
        "diff": ("history", "Print a session's changes as a unified diff"),
        "tasks": ("summaries", "List tasks"),
        "sessions": ("summaries", "List sessions"),
        "status": ("summaries", "Summarise the store"),
        "view": ("viewer", "Browse the log, or a bundle, in a local web page"),
    },
    "Verify": {
        "verify": ("verification", "Check that nothing was changed, removed or reordered"),
        "replay": ("verification", "Rebuild the projections from the log"),
        "seal": ("verification", "Close a session under one Merkle root"),
        "checkpoint": ("verification", "Print a signed checkpoint, to store externally"),
        "prove": ("verification", "Print a record's inclusion proof"),
        "witness": ("witness", "Have outside parties sign checkpoints, or run a witness"),
        "acknowledge": ("verification", "Log a rollback, a lost anchor or a new key"),
    },
    "Export and import": {
        "export": ("bundles", "Write an evidence bundle"),
        "verify-bundle": ("bundles", "Verify a bundle, without a store"),
        "report": ("viewer", "Write a task or a session as one HTML file"),
        "import": ("importing", "Import transcripts, or records from a file"),
        "backup": ("backups", "Copy a live store"),
        "restore": ("backups", "Restore or check an encrypted backup"),
    },
    "Retain": {
        "retain": ("retention", "Compress, archive or discard old content"),
        "erase": ("retention", "Permanently delete the content of records"),
        "hold": ("retention", "Protect a task or a session from erasure"),
        "release": ("retention", "Release a hold"),
    },
    "Set up": {
        "install": ("capture", "Add Colibri to an agent host"),
        "uninstall": ("capture", "Remove Colibri from an agent host"),
        "doctor": ("capture", "Check that capture is working"),
        "hook": ("capture", "Record one event from a host's hook"),
        "exclude": ("importing", "Stop capture in a directory"),
        "proxy": ("capture", "Record the calls to another MCP server"),
        "token": ("server", "Create, list and revoke tokens for HTTP"),
        "completion": ("app", "Print the script for a shell's tab completion"),
    },
}

COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}

STORE_OPTIONAL_COMMANDS = frozenset(
    {
        *("record", "summary", "usage", "log", "search", "show", "tasks", "sessions", "status"),
        *("verify", "seal", "checkpoint", "prove", "hold", "why", "diff", "witness list"),
        *("view", "report", "import", "install", "uninstall", "doctor", "hook", "exclude", "proxy"),
    }
)
"""The commands that can run without a local store. All others reject a server URL."""
