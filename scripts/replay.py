#!/usr/bin/env python3
"""Rebuild a store's projections from its log. This is `colibri replay`, with the same options:

python scripts/replay.py [--db FILE] [--check] [--json]
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    sys.argv[1:1] = ["replay"]
    if find_spec("colibri") and find_spec("click"):
        from colibri.__main__ import main

        main()
    else:  # a bare Python: use the checkout's own environment
        os.execvp("sh", ["sh", str(Path(__file__).with_name("run")), *sys.argv[1:]])
