import pickle
from dataclasses import FrozenInstanceError, asdict, fields, replace

import numpy as np
import pytest
import torch

from quantport import TensorSpec

FIELDS = {"name": "x", "shape": (1, "n"), "dtype": torch.int8, "scale": 0.5, "zero_point": -3}


@pytest.mark.parametrize("dtype", [torch.int8, np.dtype("int8")])
def test_it_is_a_frozen_dataclass_with_a_torch_dtype(dtype):
    spec = TensorSpec("x", (1, "n"), dtype, 0.5, -3)
    assert spec.dtype is torch.int8
    assert asdict(spec) == FIELDS and [field.name for field in fields(spec)] == list(FIELDS)
    assert repr(spec) == (
        "TensorSpec(name='x', shape=(1, 'n'), dtype=torch.int8, scale=0.5, zero_point=-3)"
    )
    assert {spec, pickle.loads(pickle.dumps(spec))} == {TensorSpec(**FIELDS)}
    assert replace(spec, scale=None) == TensorSpec("x", (1, "n"), torch.int8, zero_point=-3)
    assert replace(spec, dtype=torch.uint8) != spec
    with pytest.raises(FrozenInstanceError):
        spec.dtype = torch.uint8


def test_the_dtype_is_required_and_may_be_one_that_numpy_lacks():
    spec = TensorSpec("x", (), torch.bfloat16)
    assert (spec.dtype, spec.describe()["dtype"]) == (torch.bfloat16, "bfloat16")
    with pytest.raises(TypeError, match="dtype"):
        TensorSpec("x", ())
