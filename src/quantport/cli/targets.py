"""List the targets."""

from argparse import Namespace

from quantport.targets import TARGETS


def run(arguments: Namespace) -> int:
    width = max(map(len, TARGETS))
    for name, target in TARGETS.items():
        print(f"{name:{width}}  {target.summary}")
    return 0
