"""Inject faults into real stores, and check that every promise holds. Linux only."""

import argparse
import logging
import os
import random
import tempfile
import time
from pathlib import Path

from faults import disks, fuzzing, kills, power, sequences, soak, tamperings

# Each part, with its size in the full campaign and in the short one.
PARTS = {
    "kills": (kills.run_campaign, 1000, 16),
    "disks": (disks.run_campaign, 10_000, 1),
    "power": (power.run_campaign, 1000, 1),
    "tamperings": (tamperings.run_campaign, 10_000, 100),
    "sequences": (sequences.run_campaign, 5000, 40),
    "fuzzing": (fuzzing.run_campaign, 150, 4),
    "soak": (soak.run_campaign, 600, 3),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/campaign", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="a few seconds of each")
    parser.add_argument(
        "--size", type=int, help="kills, faults of each kind in an operation, cases or seconds"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}")
    for name in [name for name in os.environ if name.startswith("COLIBRI_")]:
        del os.environ[name]
    logging.getLogger("colibri").setLevel(logging.ERROR)  # the faults cause its warnings
    for name in options.parts or PARTS:
        run, full, short = PARTS[name]
        size, started = options.size or (short if options.short else full), time.monotonic()
        with tempfile.TemporaryDirectory(prefix="colibri-faults-") as scratch:
            counts = run(Path(scratch), random.Random(options.seed), size)
        print(f"{name}: passed in {time.monotonic() - started:.0f} s")
        for description, count in sorted(counts.items()):
            print(f"  {count:>9,}  {description}", flush=True)


if __name__ == "__main__":
    main()
