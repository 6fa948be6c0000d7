"""An ExecuTorch program that is one call of the Ethos-U delegate."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from executorch.exir import schema
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.scalar_type import ScalarType
from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION

from quantport import ir
from quantport.pytorch.compat import pytree, serialize_pte
from quantport.targets.ethos_u.vela import Compiled, VelaBuffer

ALIGNMENT = 16
SCALAR_TYPES = {
    ir.INT8: ScalarType.CHAR,
    ir.UINT8: ScalarType.BYTE,
    ir.INT16: ScalarType.SHORT,
    ir.INT32: ScalarType.INT,
    ir.FLOAT32: ScalarType.FLOAT,  # of an input that nothing reads
}


def delegate_blob(compiled: Compiled) -> bytes:
    """Named blocks, each a 32-byte head and padded data, as `VelaBinStream.cpp` reads them."""
    blocks = {
        b"vela_bin_stream": b"",
        b"cmd_data": compiled.commands,
        b"weight_data": compiled.weights,
        b"scratch_size": struct.pack("<I", compiled.scratch_size),
        b"inputs": _buffers(compiled.inputs),
        b"outputs": _buffers(compiled.outputs),
        b"vela_end_stream": b"",
    }
    return b"".join(
        struct.pack(f"<16sI12x{_aligned(len(data))}s", name, len(data), data)
        for name, data in blocks.items()
    )


def _buffers(buffers: Sequence[VelaBuffer]) -> bytes:
    rows = (struct.pack("<9i", *shape, *rest) for shape, *rest in buffers)
    return struct.pack("<i", len(buffers)) + b"".join(rows)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def program(graph: ir.Graph, used: ir.Graph, accelerator: str, compiled: Compiled) -> bytes:
    """`used` lacks the inputs of `graph` that nothing reads."""
    ports, count = graph.inputs + graph.outputs, len(graph.inputs)
    *offsets, size = accumulate((_aligned(port.tensor.nbytes) for port in ports), initial=0)
    forward = _method("forward", list(map(_tensor, ports, offsets)), count)
    forward.non_const_buffer_sizes.append(size)

    passed = [graph.sources.index(x) for x in used.sources] + forward.outputs
    forward.chains[0].instructions.append(schema.Instruction(schema.DelegateCall(0, passed)))
    inline = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
    specs = [CompileSpec("target", accelerator.encode())]
    forward.delegates.append(schema.BackendDelegate("EthosUBackend", inline, specs))

    methods = [forward]
    for side, group in ("input", graph.inputs), ("output", graph.outputs):
        for index, port in enumerate(group):
            if port.scale is not None:  # under the names that ExecuTorch's own passes give them
                methods.append(_method(f"{side}{index}_scale", [schema.Double(float(port.scale))]))
                methods.append(_method(f"{side}{index}_zp", [schema.Int(port.zero_point or 0)]))
    whole = schema.Program(
        version=EXECUTORCH_SCHEMA_VERSION,
        execution_plan=methods,
        constant_buffer=[schema.Buffer(b"")],  # index 0 stands for "not a constant"
        backend_delegate_data=[schema.BackendDelegateInlineData(delegate_blob(compiled))],
        segments=[],
        constant_segment=schema.SubsegmentOffsets(0, []),
    )
    return serialize_pte(whole, extract_delegate_segments=True)


def _method(name: str, values: list[Any], inputs: int = 0) -> schema.ExecutionPlan:
    """A method that takes the first `inputs` of `values` and returns the rest."""
    taken, returned = list(range(inputs)), list(range(inputs, len(values)))
    trees: Any = (tuple(taken), {}), tuple(returned) if len(returned) > 1 else 0
    structures = (pytree.treespec_dumps(pytree.tree_structure(tree)) for tree in trees)
    return schema.ExecutionPlan(
        name=name,
        container_meta_type=schema.ContainerMetadata(*structures),
        values=list(map(schema.EValue, values)),
        inputs=taken,
        outputs=returned,
        chains=[schema.Chain([], [], [], None)],
        operators=[],
        delegates=[],
        non_const_buffer_sizes=[0],
    )


def _tensor(port: ir.Port, offset: int) -> schema.Tensor:
    return schema.Tensor(
        scalar_type=SCALAR_TYPES[port.tensor.dtype],
        storage_offset=0,
        sizes=list(port.logical_shape),
        dim_order=list(port.order or range(port.tensor.rank)),
        requires_grad=False,
        layout=0,
        data_buffer_idx=0,
        allocation_info=schema.AllocationDetails(1, offset, 0),
        shape_dynamism=schema.TensorShapeDynamism.STATIC,
    )
