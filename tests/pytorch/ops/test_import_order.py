"""Registration is for the life of a process, so each order of imports has its own."""

import os
import subprocess
import sys

import torch

from support.cadence import pattern
from support.exported import int4_pte, with_int4_groups
from support.quantized import snr

# Importing these libraries makes millions of objects, and collecting them is a waste of time.
PRELUDE = "import gc; gc.disable(); import os, sys, torch"
ENDING = "sys.stdout.flush(); os._exit(0)"  # so is taking them apart


def run(script, folder):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-c", f"{PRELUDE}\n{script}\n{ENDING}"]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


RELU = """
x = torch.tensor([-9, 40], dtype=torch.int8)
assert torch.ops.cadence.quantized_relu.per_tensor(x, 0, 0, 2**30, 0).tolist() == [0, 20]
"""


UPSTREAM_FIRST = f"""
from executorch.runtime import Runtime
import executorch.kernels.quantized

method = Runtime.get().load_program("model.pte").load_method("forward")
torch.save(method.execute([torch.load("x.pt")])[0], "y.pt")
assert "quantport" not in sys.modules

import executorch.backends.cadence.aot.ops_registrations
import quantport as qp

qp.register_ops()
qp.register_ops()
{RELU}"""


def test_upstream_runs_a_pte_alone_and_quantport_may_come_after_it(tmp_path):
    model, x, artifact = int4_pte()
    artifact.save(tmp_path)
    torch.save(x, tmp_path / "x.pt")
    run(UPSTREAM_FIRST, tmp_path)
    assert snr(model(x), torch.load(tmp_path / "y.pt")) > 60


RIVAL = """
import torch
library = torch.library.Library("quantized_decomposed", "FRAGMENT")
library.define("mixed_linear.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
"""
QUANTPORT_FIRST = f"""
import quantport as qp

def check_saved(name):
    x, y = torch.load(name + ".pt")
    assert (qp.compile(name + ".pt2", target="reference")(x) - y).norm() < 0.02 * y.norm()

# Without ExecuTorch, a saved program loads torchao's operators.
sys.modules["executorch"] = None
check_saved("subclass")
qp.register_ops()
assert torch.ops.torchao.quantize_affine and torch.ops.quantized_decomposed.quantize_per_token
del sys.modules["executorch"]

# A clash is an error and no abort, and can be put right.
import rival
try:
    qp.register_ops()
except qp.QuantportError as error:
    print(error)
rival.library._destroy()

assert not hasattr(torch.ops.cadence, "quantized_relu")
check_saved("fused")
print("upstream:", file=sys.stderr)

import executorch.kernels.quantized
import executorch.backends.cadence.aot.compiler
from executorch import exir, runtime
{RELU}
x = torch.randn(2, 8)
model = qp.quantize(torch.nn.Linear(8, 4), [x])
pte = exir.to_edge(torch.export.export(model, (x,))).to_executorch().buffer
program = runtime.Runtime.get().load_program(pte)
torch.testing.assert_close(program.load_method("forward").execute([x])[0], model(x))
"""


def test_quantport_loads_operators_quietly_names_a_clash_and_lets_upstream_come_after(tmp_path):
    fused, x = pattern("keyword"), torch.randn(2, 8)
    cases = {
        "subclass": (torch.export.export(with_int4_groups(torch.nn.Linear(8, 4), 4), (x,)), x),
        "fused": (fused.fused, fused.samples[1][0]),
    }
    for name, (program, sample) in cases.items():
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.save((sample, program.module()(sample)), tmp_path / f"{name}.pt")
    (tmp_path / "rival.py").write_text(RIVAL)
    result = run(QUANTPORT_FIRST, tmp_path)
    assert result.stderr.startswith("upstream:")
    for part in ("mixed_linear.out", "rival.py", "quantized_ops_aot_lib"):
        assert part in result.stdout
