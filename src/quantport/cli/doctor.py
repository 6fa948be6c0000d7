"""Say which targets can be built and run here, and what the rest lack."""

from argparse import Namespace
from collections import defaultdict
from importlib.metadata import version
from platform import python_version

from quantport.errors import QuantportError
from quantport.targets import TARGETS
from quantport.targets.cores import CORES
from quantport.targets.extras import install_command, is_installed


def run(arguments: Namespace) -> int:
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchao", "numpy"))
    print(f"{versions}, Python {python_version()}\n")
    width = max(map(len, TARGETS))
    lacking: dict[str, list[str]] = defaultdict(list)
    print(f"{'Target':{width}}  Builds  Runs  With")
    for name, target in TARGETS.items():
        builds, tools, problem = True, "", None
        if target.extra and not is_installed(target.extra):
            builds, problem = False, f"Install the extra: {install_command(target.extra)}"
        elif target.is_c:
            from quantport.engines.readiness import tools_for

            try:
                tools = ", ".join(tools_for(CORES.get(name)))
            except QuantportError as error:
                problem = str(error)
        elif target.extra:
            tools = f"the {target.extra!r} extra"
        if problem:
            lacking[problem].append(name)
        answers = f"{'yes' if builds else 'no':6}  {'no' if problem else 'yes':4}"
        print(f"{name:{width}}  {answers}  {tools}".rstrip())
    for problem, names in lacking.items():
        print(f"\nFor {', '.join(names)}:\n  {problem}")
    return 0
