"""Run benchmarks and print a Markdown table. Exits 1 if a row misses its "Must"."""

import argparse
import dataclasses
import importlib
import json
import os
import pkgutil
import shutil
import sys
import tempfile
from pathlib import Path

import bench
from bench.chart import render_chart
from bench.harness import BENCHMARKS, Bench
from bench.sweep import run_sweep
from bench.table import HEADER, format_row


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only those whose name starts so")
    parser.add_argument("--list", action="store_true", help="list the benchmarks")
    parser.add_argument("--quick", action="store_true", help="small stores and two rounds")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--stores", type=Path, help="keep built stores here, and reuse them")
    parser.add_argument("--save", type=Path, help="also append the figures here as JSON Lines")
    parser.add_argument("--chart", type=Path, help="draw the rows that have a peer in this SVG")
    parser.add_argument(
        "--sweep", action="store_true", help="time every operation instead; names are store shapes"
    )
    options = parser.parse_args()
    for module in pkgutil.iter_modules(bench.__path__):
        if module.name != "__main__":
            importlib.import_module(f"bench.{module.name}")
    names = [name for name in BENCHMARKS if name.startswith(tuple(options.names) or "")]
    if options.list or not (names or options.sweep):
        print(*BENCHMARKS, sep="\n")
        return 0 if options.list else 2
    figures = []
    with tempfile.TemporaryDirectory(prefix="colibri-bench-") as scratch:
        os.environ["HOME"] = scratch  # peers write there
        for name in [name for name in os.environ if name.startswith("COLIBRI_")]:
            del os.environ[name]
        stores = None if options.sweep else options.stores  # a sweep modifies its stores
        context = Bench(Path(scratch), options.seed, options.quick, stores)
        if options.sweep:
            run_sweep(context, options.names)
            return 0
        print(HEADER)
        for name in names:
            for figure in BENCHMARKS[name](context):
                print(format_row(figure), flush=True)
                figures.append(figure)
                if options.save:
                    with options.save.open("a") as file:
                        print(json.dumps(dataclasses.asdict(figure)), file=file)
            shutil.rmtree(context.scratch / "work", ignore_errors=True)
    if options.chart:
        options.chart.write_text(render_chart(figures), encoding="utf-8")
    return int(any(f.must is not None and not f.meets_target(f.must) for f in figures))


if __name__ == "__main__":
    sys.exit(main())
