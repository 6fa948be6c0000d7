"""Registration is for the life of a process, so each case has its own."""

import os
import subprocess
import sys

import torch

from support.cadence import pattern

# Importing these libraries makes millions of objects, and collecting them is a waste of time.
PRELUDE = "import gc; gc.disable(); import sys, torch, quantport as qp"


def run(script, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"{PRELUDE}\n{script}", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


RELU = """
x = torch.tensor([-9, 40], dtype=torch.int8)
assert torch.ops.cadence.quantized_relu.per_tensor(x, 0, 0, 2**30, 0).tolist() == [0, 20]
"""


def test_upstream_may_come_first():
    run(f"""
import executorch.kernels.quantized
import executorch.backends.cadence.aot.ops_registrations
qp.register_ops()
qp.register_ops()
{RELU}""")


def test_a_clash_names_both_owners_and_upstream_may_come_after_it_is_put_right(tmp_path):
    (tmp_path / "rival.py").write_text("""
import torch
library = torch.library.Library("quantized_decomposed", "FRAGMENT")
library.define("quantize_per_tensor.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
""")
    script = f"""
sys.path.append(sys.argv[1])
import rival
try:
    qp.register_ops()
except qp.QuantportError as error:
    print(error)
rival.library._destroy()
qp.register_ops()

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
    message = run(script, str(tmp_path)).stdout
    assert all(
        x in message for x in ("quantize_per_tensor.out", "rival.py", "quantized_ops_aot_lib")
    )


def test_saved_programs_load_their_own_operators_and_nothing_is_printed(tmp_path):
    """ExecuTorch is absent until the program with Cadence's operators needs it."""
    from torchao import quantization as ao

    fused, model, x = pattern("keyword"), torch.nn.Linear(8, 4), torch.randn(2, 8)
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(4)))
    cases = {
        "subclass": (torch.export.export(model, (x,)), x),
        "fused": (fused.fused, fused.samples[1][0]),
    }
    for name, (program, sample) in cases.items():
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.save((sample, program.module()(sample)), tmp_path / f"{name}.pt")
    script = """
def check(path):
    x, y = torch.load(path + ".pt")
    assert (qp.compile(path + ".pt2", target="reference")(x) - y).norm() < 0.02 * y.norm()

sys.modules["executorch"] = None
check(sys.argv[1])
qp.register_ops()
assert torch.ops.torchao.quantize_affine and torch.ops.quantized_decomposed.quantize_per_token
del sys.modules["executorch"]
check(sys.argv[2])
"""
    assert run(script, *(str(tmp_path / name) for name in cases)).stderr == ""
