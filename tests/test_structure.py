"""The rules of docs/architecture.md that a program can check."""

import ast
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "src" / "quantport"
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text(encoding="utf-8"))
    )
    for path in PACKAGE.rglob("*.py")
}


def imported_on_loading(tree):
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)


def test_no_imports_run_in_a_circle():
    imports = {name: TREES.keys() & set(imported_on_loading(tree)) for name, tree in TREES.items()}
    assert len(list(TopologicalSorter(imports).static_order())) == len(TREES) > 100


def test_no_two_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert names["Model"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_public_face_lies_in_the_root():
    loose = {path.stem for path in PACKAGE.glob("*.py")}
    assert loose == {"__init__", "__main__", "api", "errors"}


def test_the_shares_of_the_slow_tests_cover_each_once(tmp_path):
    tests = Path(__file__).parent
    (tmp_path / "conftest.py").write_text((tests / "conftest.py").read_text())
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "@pytest.mark.quick('0')\n"
        "@pytest.mark.parametrize('n', range(20))\n"
        "def test(n): print('ran', n)\n"
    )
    options = ["-c", str(tests.parent / "pyproject.toml"), "-qs", "-p", "no:cacheprovider", "."]
    script = (
        f"import pytest\nfor n in range(5, 13): pytest.main({options} + [f'--slow-share={{n}}'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    ran = Counter(int(line.split()[-1]) for line in printed.splitlines() if "ran " in line)
    assert ran == {0: 8} | dict.fromkeys(range(1, 20), 1)
