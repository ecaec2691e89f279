#!/usr/bin/env -S python3 -B
"""Holds hipc's GPU tapes and machine code to structural limits that a first-rate kernel meets. It needs no GPU.

It needs the pip packages of tools/standin/requirements.txt, and `nvdisasm`: pip's nvidia-cuda-nvdisasm, or one on PATH.
A measure is a count, not a time, and a limit is derived from a design, not measured: a timing on a GPU overrules both.
It exits with 1 if any budget is missed.
"""

import argparse
import sys
from pathlib import Path

from kernel_budgets import report
from kernel_budgets.budget import Result
from kernel_budgets.measures import BUDGETS
from kernel_budgets.tapes import Tapes


def parse_arguments() -> argparse.Namespace:
    names = list(BUDGETS)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hipc", type=Path, help="the binary")
    parser.add_argument("--only", nargs="+", default=names, choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--markdown", action="store_true", help="print one table, with a row for each budget")
    args = parser.parse_args()
    if not args.hipc.is_file():
        parser.error(f"{args.hipc} is not a file")
    return args


def main() -> int:
    args = parse_arguments()
    tapes = Tapes(args.hipc.resolve())
    results = []
    for name in args.only:
        budget = BUDGETS[name]
        result = Result(budget, list(budget.measure(tapes)))
        results.append(result)
        if not args.markdown:
            print(report.details(result), flush=True)
    print(report.table(results) if args.markdown else report.summary(results))
    return 0 if all(result.is_met for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
