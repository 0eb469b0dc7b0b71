"""The local web viewer and the printable report."""
