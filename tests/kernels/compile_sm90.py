"""Compiles each kind of kernel for an H100, without a GPU, and prints its properties as JSON.

The kernels are launched through `TritonKernel`, so Triton specialises them on realistic arguments.
"""

import json
import re
import subprocess
import tempfile
import warnings
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from snn_torch.functional.codes import CodeNeighbourhood
from snn_torch.functional.context import Links
from snn_torch.functional.ranges import Scale
from snn_torch.kernels.batch_backend import Competition
from snn_torch.kernels.cuda import TritonKernel
from snn_torch.kernels.cuda.batch import TritonBatchKernel
from snn_torch.kernels.interface import MembershipParameters, SlowKernelWarning, SpatialDelays, tabulate_neighbourhood
from snn_torch.kernels.torch_backend import LatencyReference

compiled_kernels = []


def compile_only(kernel, grid):
    return lambda *arguments, **options: compiled_kernels.append(kernel.warmup(*arguments, grid=grid, **options))


def launch_product_filter(x, scale, neuron_count, labels):
    margins = torch.rand(x.shape[1], 256, 2, neuron_count) + torch.tensor([[-3], [3]])
    kernel = TritonKernel(margins)
    kernel._lookup_count = 1 << 40
    kernel.write_labels(x, scale, None, labels.zero_())


def create_launchers(dtype, feature_count, neuron_count, step_count, segment_count, row_count=1000):
    """A function that launches each kernel, for one model shape."""
    x = torch.zeros(1, feature_count, dtype=dtype).expand(row_count, -1)
    levels, error_flag = x.byte(), torch.zeros(1).int() if dtype.is_floating_point else None
    margins = torch.zeros(feature_count, 256, step_count, neuron_count)
    out = torch.empty(row_count, neuron_count)
    labels = torch.empty(row_count).int()
    kernel = TritonKernel(margins)
    scale = Scale(torch.zeros(feature_count, segment_count + 1), torch.zeros(feature_count, segment_count))
    reference = LatencyReference(
        scale, torch.zeros(feature_count, 2).byte(), torch.tensor(1.0).double(), TritonKernel(margins[..., :1]), 0, None
    )
    batch = TritonBatchKernel(margins.expand(2, *margins.shape))
    rows = Competition(levels.expand(2, -1, -1), torch.ones(2).long(), torch.zeros(256, 8))
    means, is_active = torch.zeros(2, 4, neuron_count, 8 * feature_count), torch.ones(2, 4).bool()
    delays, image_labels = SpatialDelays(torch.zeros(2, 5, 5, neuron_count), 8, 0, 40), labels.repeat(2, 1)
    return {
        "competition": lambda: batch.compete(rows, means, None, is_active, image_labels),
        "neighbourhood": lambda: batch.compete(rows, means, CodeNeighbourhood(is_active.float(), 5), is_active),
        "delayed": lambda: batch.write_winners(rows.levels, delays, image_labels),
        "diffusion": lambda: kernel.spatial.diffuse_values(out, Links([7], torch.zeros(1, row_count + 7))),
        "colours": lambda: kernel.look_up_colours(levels, torch.empty(1 << 24, dtype=torch.int8), labels),
        "filter": lambda: launch_product_filter(x, scale, neuron_count, labels),
        "quantise": lambda: kernel.quantise_values(x, scale),
        "lab": lambda: kernel.convert_to_lab(levels),
        "winners": lambda: kernel.write_winners(levels, labels),
        "crossings": lambda: kernel.compute_crossings(levels),
        "label": lambda: kernel.write_labels(x, scale, error_flag, labels),
        "lateness": lambda: kernel.write_responses(x, reference, None, error_flag, out),
        "fuzzy": lambda: kernel.write_responses(x, reference, MembershipParameters(2, None), error_flag, out),
        "fuzzifier_3": lambda: kernel.write_responses(x, reference, MembershipParameters(3, None), error_flag, out),
        "possibilistic": lambda: kernel.write_responses(
            x, reference, MembershipParameters(1.5, torch.ones(neuron_count)), error_flag, out
        ),
        "statistics": lambda: kernel.collect_statistics(levels, tabulate_neighbourhood("gaussian", np.ones(1))),
        "winner_statistics": lambda: kernel.collect_statistics(levels, tabulate_neighbourhood("winner", np.ones(1))),
    }


# Together, these cover every compile-time branch.
VARIANTS = [
    ((torch.uint8, 3, 8, 2, 1), "lab winners crossings fuzzy statistics competition neighbourhood delayed"),
    ((torch.uint8, 3, 20, 2, 1), "neighbourhood delayed diffusion colours"),
    ((torch.float32, 128, 100, 2, 1), "filter competition neighbourhood"),
    ((torch.uint16, 200, 100, 2, 1), "label lateness winner_statistics filter"),
    ((torch.float32, 16, 100, 5, 3), "quantise label fuzzifier_3 possibilistic statistics"),
    ((torch.bfloat16, 2, 4096, 2, 1), "label"),
    ((torch.float64, 1, 1, 2, 1, 1), "crossings label"),
]


def describe_kernel(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    ptx = kernel.asm["ptx"]
    return {
        "target": re.search(r"\.target (\w+)", ptx)[1],
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "vector_loads": len(re.findall(r"ld\.global\S*\.v4\.", ptx)),
        "tensor_core_products": len(re.findall(r"mma(_async)?\.sync", ptx)),
        "shared_bytes": kernel.metadata.shared,
        "exact_divisions": ptx.count("div.rn.f32"),
        "fused_float64": ptx.count("fma.rn.f64"),
        "barriers": len(re.findall(r"\bbar(rier)?\.(cta\.)?sync", ptx)),
    }


def mock_h100_driver():
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = compile_only


def launch_winners_with_int64_row_count():
    with torch.device("meta"):
        levels = torch.empty(2**31 + 5, 3, dtype=torch.uint8)
        TritonKernel(torch.zeros(3, 256, 2, 8)).write_winners(levels, torch.empty(len(levels), dtype=torch.int32))


if __name__ == "__main__":
    warnings.simplefilter("error", SlowKernelWarning)
    mock_h100_driver()
    for shape, names in VARIANTS:
        for name in names.split():
            create_launchers(*shape)[name]()
            print(
                json.dumps(
                    {"name": name, "features": shape[1], "neurons": shape[2], **describe_kernel(compiled_kernels.pop())}
                )
            )
    launch_winners_with_int64_row_count()
    print(json.dumps({"name": "long_winners", "features": 3, "neurons": 8, **describe_kernel(compiled_kernels.pop())}))
