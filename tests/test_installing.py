"""The package as users get it: built, without extras, and away from the checkout."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hatchling.builders.wheel import WheelBuilder

from quantport.targets import EXTRAS

ROOT = Path(__file__).parents[1]
COMPILE = [
    "compile",
    "net.pt2",
    "-c",
    "data.npy",
    "-t",
    "cortex-m4",
    "--library=cmake",
    "-o",
    "out",
]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("dist"))
    (path,) = WheelBuilder(str(ROOT)).build(directory=folder, versions=["standard"])
    return path


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    data = torch.randn(16, 6)
    torch.export.save(torch.export.export(torch.nn.Linear(6, 3), (data[:1],)), "net.pt2")
    np.save("data.npy", data)


def assert_compiles(*command, **options):
    printed = subprocess.check_output([*command, *COMPILE], text=True, **options)
    assert "cycles" in printed.lower()  # so the code was built and run
    written = {path.name for path in Path("out").iterdir()}
    assert written == {"CMakeLists.txt", "net.c", "net.h", "report.html", "report.json"}


def test_the_wheel_holds_every_file_of_the_package(wheel):
    source = ROOT / "src"
    files = (path for path in (source / "quantport").rglob("*") if path.is_file())
    expected = {x.relative_to(source).as_posix() for x in files if "__pycache__" not in x.parts}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == expected
    assert "quantport/py.typed" in packed


def test_the_wheel_compiles_for_cortex_m_with_no_extra(wheel, project):
    zipfile.ZipFile(wheel).extractall("site")
    absent = sorted({"sklearn", "scipy", "pytest"}.union(*EXTRAS.values()))
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import quantport.cli as cli; "
        f"assert cli.__file__.startswith({str(Path('site').resolve())!r}); sys.exit(cli.main())"
    )
    assert_compiles(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": "site"})


@pytest.mark.slow
def test_a_new_environment_installs_the_wheel_and_a_git_url(wheel, project):
    """The URL gives the last commit, not the working tree."""
    venv.create("env", with_pip=True)
    for requirement in wheel, f"git+{ROOT.as_uri()}":
        install = ["install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement]
        subprocess.run(["env/bin/pip", *install], check=True)
        assert_compiles("env/bin/quantport")
        subprocess.run(["env/bin/pip", "uninstall", "--yes", "quantport"], check=True)
        for path in Path("out").iterdir():
            path.unlink()
