"""How many bytes a launch moves to and from the GPU's memory."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from benchmarks.simulated.device import storage_of
from rmm_fx._torch import need

# The kernels that read only some rows of their first argument, when its entries are in range.
_ROWS_READ = {"check_sizes": 0, "weighted_mean": 64}


def of_tensors(tensors: Iterable[Tensor]) -> int:
    """Each tensor once and whole. A broadcast one counts for the memory behind it."""
    sizes = {
        (storage_of(tensor), tensor.storage_offset()): min(
            tensor.nbytes, tensor.untyped_storage().nbytes()
        )
        for tensor in tensors
    }
    return sum(sizes.values())


def of_hand_written(name: str, tensors: list[Tensor]) -> int:
    """A hand-written kernel has no schedule to tell what it reads, so most count as reading all."""
    if name == "cross_entropy_rows":
        # It reads the logits twice, and writes over them.
        return 2 * tensors[0].nbytes + of_tensors(tensors)
    if name not in _ROWS_READ:
        return of_tensors(tensors)
    matrix, *others = tensors
    return _ROWS_READ[name] * matrix.shape[1] * matrix.element_size() + of_tensors(others)


def of_generated(kernel: Any) -> int:
    """From Inductor's schedule of a kernel, in which a gather reads only the rows that it takes.

    Sizes that vary count at their value in the batch being compiled.
    """
    graph = need("_inductor.virtualized", "V").graph
    arguments = kernel.args
    passed = {*arguments.input_buffers, *arguments.output_buffers, *arguments.inplace_buffers}
    passed |= {name for name, real in graph.scheduler.mutation_real_name.items() if real in passed}
    passed -= set(kernel.removed_buffers)
    accesses = [node.read_writes for node in kernel.features.scheduler_nodes()]
    writes = [access for node in accesses for access in node.writes]
    # What the kernel wrote itself it still has in registers.
    written = {access.name for access in writes}
    reads = [access for node in accesses for access in node.reads if access.name not in written]
    scratch = sum(
        _value(part.count, graph) * part.dtype.itemsize for part in arguments.workspace_args
    )
    return _touched(reads, passed, graph) + _touched(writes, passed, graph) + scratch


def _touched(accesses: list[Any], buffers: set[str], graph: Any) -> int:
    """The bytes that the accesses reach, and for each buffer no more than it has."""
    indexed = need("_inductor.dependencies", "MemoryDep")
    patterns = collections.defaultdict(set)
    for access in accesses:
        if isinstance(access, indexed) and access.name in buffers:
            count = math.prod(
                _value(size, graph)
                for variable, size in access.ranges.items()
                if access.is_indirect() or variable in access.index.free_symbols
            )
            patterns[access.name].add((access.index, count))
    return sum(
        min(sum(count for _, count in found), _value(graph.get_numel(name), graph))
        * graph.get_dtype(name).itemsize
        for name, found in patterns.items()
    )


def _value(size: Any, graph: Any) -> int:
    # The name depends on torch's version.
    hint = getattr(graph.sizevars, "optimization_hint", None) or graph.sizevars.size_hint
    return int(hint(size))
