"""Feed damaged inputs to ovserve's parsers. Each must be accepted, or refused as documented."""

import argparse
import faulthandler
import logging
import math
import sys
import warnings

from tests.fuzz.running import run
from tests.fuzz.targets import TARGETS

ROW = "{:<20}{:>9}{:>10}{:>9}{:>10}{:>8}{:>12}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--inputs", type=int, default=100_000, help="shared among all targets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=[target.name for target in TARGETS])
    arguments = parser.parse_args()
    faulthandler.enable()
    logging.disable()
    warnings.simplefilter("ignore")

    print(ROW.format("Target", "Inputs", "Accepted", "Refused", "Findings", "CPU s", "Slowest ms"))
    inputs = findings = 0
    for target in TARGETS:
        if arguments.only and target.name not in arguments.only:
            continue
        count = math.ceil(arguments.inputs * target.share / 100)
        tally = run(target, count, arguments.seed, watchdog=True)
        counts = (tally.inputs, tally.accepted, tally.refused, len(tally.findings))
        times = (round(tally.seconds), round(1000 * tally.slowest))
        print(ROW.format(target.name, *counts, *times), flush=True)
        for finding in tally.findings.values():
            print(f"\n{finding}", file=sys.stderr)
        inputs += tally.inputs
        findings += len(tally.findings)
    print(f"{inputs} inputs, {findings} findings")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
