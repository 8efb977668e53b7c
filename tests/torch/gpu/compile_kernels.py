"""Compile the Triton kernels for an H100, and print a JSON line for each. It needs no GPU.

python tests/torch/gpu/compile_kernels.py N_FIELDS,N_FACTORS,IS_DENSE,LOSS_CODE ...

Kernel launches are replaced by compilation, so the arguments are those of real calls.
"""

import json
import re
import subprocess
import sys
from functools import partial
from tempfile import NamedTemporaryFile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from fieldwise.data.encoding.rows import Rows
from fieldwise.kernels.solvers.workspace import StepInputs
from fieldwise.model.parameters import Parameters
from fieldwise.torch.feature_batch import FeatureBatch
from fieldwise.torch.gpu import operators
from fieldwise.torch.gpu.backend import GpuBackend
from fieldwise.training.base.backend import SharedWeights, ShrinkageInputs

H100 = GPUTarget(backend="cuda", arch=90, warp_size=32)
POINTER_ALIGNMENT = 16  # Triton specializes a launch on pointers with this alignment, in bytes.


def read_resource_usage(cubin):
    """Return the registers, and the bytes of stack and local memory, of each thread."""
    with NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return {name: int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")}


def compile_kernel(kernel, num_warps=4, **arguments):
    constants = {
        parameter.name: arguments[parameter.name]
        for parameter in kernel.params
        if parameter.is_constexpr or arguments[parameter.name] is None
    }
    signature = {
        name: "constexpr" if name in constants else mangle_type(arguments[name])
        for name in kernel.arg_names
    }
    attributes = {
        (index,): [["tt.divisibility", POINTER_ALIGNMENT]]
        for index, type_name in enumerate(signature.values())
        if "*" in type_name
    }
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=H100, options={"num_warps": num_warps})
    atomics = re.findall(r"\b(?:red|atom)\.global\S*", compiled.asm["ptx"])
    record = {"name": kernel.__name__, "atomics": sorted(set(atomics))}
    print(json.dumps(record | read_resource_usage(compiled.asm["cubin"])))


def launch_kernels(n_fields, n_factors, is_dense, loss_code):
    parameters = Parameters.create_zeros(n_fields, n_fields, n_factors)
    linear = np.ones((n_fields + 1, 2), np.float32)
    weights = SharedWeights(parameters, parameters, linear, field_bounds=np.arange(n_fields + 1))
    backend = GpuBackend(weights, torch.device("cpu"))
    average = backend.weights.average
    features = np.arange(n_fields)
    rows = Rows.from_dense(features[None])
    rows = rows if is_dense else rows.to_sparse()
    ones = np.ones(n_fields, np.float32)
    sample_weights = ones[: 0 if is_dense else 1]
    inputs = StepInputs(np.arange(1), ones[:1], sample_weights, loss_code, 0.1, 0.1)
    backend.run_steps(rows, inputs, lambda _: None)
    with np.errstate(invalid="ignore"):  # No kernel runs, so the scores are uninitialized.
        average.score_unchecked(rows)
    backend.shrink_and_average(
        ShrinkageInputs(features, np.int16(features), ones, ones, 1, 1, 1, np.diag(ones), 1)
    )
    ids = torch.from_numpy(features[None])
    batch = FeatureBatch(ids, None if is_dense else torch.ones(ids.shape), [1] * n_fields)
    table = average.table.tensor
    operators.compute_pair_gradient(table, average.layout, batch, torch.ones(1), ids, n_fields)


if __name__ == "__main__":
    JITFunction.__getitem__ = lambda kernel, grid: partial(compile_kernel, kernel)
    for case in sys.argv[1:]:
        launch_kernels(*map(int, case.split(",")))
