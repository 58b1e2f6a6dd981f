"""Serialising JAX exports, and checking their StableHLO before a site runs it.

Only operations that compute arrays from arrays are allowed. None reads or writes a file, a socket
or another device, calls back into Python, carries machine code, or returns uninitialised memory,
which could hold rows.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend.mlir import deserialize_portable_artifact, serialize_portable_artifact

from covey.backends.jax.compat import PassManager, mlir, stablehlo

_STABLEHLO = """
    abs add and atan2 batch_norm_grad batch_norm_inference batch_norm_training bitcast_convert
    broadcast broadcast_in_dim case cbrt ceil cholesky clamp compare complex composite concatenate
    constant convert convolution cosine count_leading_zeros divide dot_general
    dynamic_broadcast_in_dim dynamic_conv dynamic_gather dynamic_iota dynamic_pad dynamic_reshape
    dynamic_slice dynamic_update_slice exponential exponential_minus_one fft floor gather
    get_dimension_size get_tuple_element if imag iota is_finite log log_plus_one logistic maximum
    minimum multiply negate not optimization_barrier or pad popcnt power real real_dynamic_slice
    reduce reduce_precision reduce_window remainder reshape return reverse rng_bit_generator
    round_nearest_afz round_nearest_even rsqrt scatter select select_and_scatter shift_left
    shift_right_arithmetic shift_right_logical sign sine slice sort sqrt subtract tan tanh transpose
    triangular_solve tuple while xor
"""
_OPERATIONS = frozenset(
    {"builtin.module", "func.call", "func.func", "func.return"}
    | {f"stablehlo.{name}" for name in _STABLEHLO.split()}
)
# Checks of sizes, a few operations for unknown sizes, and dense linear algebra.
_CUSTOM_CALLS = re.compile(
    r"shape_assertion|mhlo\.(topk|erf|tan)|cu_threefry2x32_ffi|cu_lu_pivots_to_permutation"
    r"|stablehlo\.dynamic_(top_k|approx_top_k|reduce_window|rng_bit_generator)|ApproxTopK"
    r"|lapack_[sdcz](potrf|getrf|geqrf|orgqr|ungqr|gesdd|gesvd|syevd|heevd|trsm|sytrd|hetrd|gtsv)_ffi"
    r"|cusolver_(potrf|getrf|geqrf|orgqr|gesvd|gesvdj|syevd|sytrd)_ffi|cusparse_gtsv2_ffi"
)


def export_bytes(exported: jax.export.Exported) -> bytes:
    """Serialise an export without its debug information, which names the user's source files."""
    with mlir.make_ir_context():
        module = deserialize_portable_artifact(exported.mlir_module_serialized)
        PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        stripped = _portable(module)
    return bytes(dataclasses.replace(exported, mlir_module_serialized=stripped).serialize())


def _portable(module: mlir.ir.Module) -> bytes:
    """The module in the oldest StableHLO that JAX itself would write."""
    requirement = stablehlo.StablehloCompatibilityRequirement.WEEK_4
    version = stablehlo.get_version_from_compatibility_requirement(requirement)
    return bytes(serialize_portable_artifact(module, version, True))


def forbidden_in(export: bytes) -> Iterator[str]:
    """What an export holds beyond the allow-list, by name."""
    with _opened(export) as (exported, module):
        if exported.ordered_effects or exported.unordered_effects or exported.nr_devices != 1:
            yield "a side effect, or a second device"
        for operation in _operations_of(module):
            if operation.name == "stablehlo.custom_call":
                target = mlir.ir.StringAttr(operation.attributes["call_target_name"]).value
                if not _CUSTOM_CALLS.fullmatch(target):
                    yield f"the call {target}"
            elif operation.name not in _OPERATIONS:
                yield operation.name


@contextmanager
def _opened(export: bytes) -> Iterator[tuple[jax.export.Exported, Any]]:
    """An export, and the StableHLO module in it."""
    exported = jax.export.deserialize(bytearray(export))
    with mlir.make_ir_context():
        yield exported, deserialize_portable_artifact(exported.mlir_module_serialized)


def _operations_of(module: Any) -> Iterator[Any]:
    pending = [module.operation]
    while pending:
        yield (operation := pending.pop())
        blocks = (block for region in operation.regions for block in region)
        pending += (inner.operation for block in blocks for inner in block)


def is_steered(export: bytes) -> bool:
    """Whether any input of the export can reach the condition of a branch or a loop."""
    with _opened(export) as (exported, module):
        operations = list(_operations_of(module))
        functions = {
            _symbol(op.attributes["sym_name"]): op for op in operations if op.name == "func.func"
        }
        flows = defaultdict(list)
        for operation in operations:
            for source, target in _flows(operation, functions):
                flows[source].append(target)
        pending = _arguments(functions["main"].regions[0])[len(exported.platforms) > 1 :]
        reached = set(pending)  # all but the index of the platform, which comes first
        while pending:
            pending += (new := set(flows[pending.pop()]) - reached)
            reached |= new
        return any(value in reached for op in operations for value in _deciding(op))


def _flows(operation: Any, functions: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """The data-flow edges of an operation, as (source, target) pairs.

    Calls and loops pass values by position. Elsewhere, every input is taken to reach every output.
    """
    operands, results = list(operation.operands), list(operation.results)
    if operation.name == "func.call":
        callee = functions[_symbol(operation.attributes["callee"])].regions[0]
        yield from zip(operands, _arguments(callee), strict=True)
        yield from zip(_returned(callee), results, strict=True)
    elif operation.name == "stablehlo.while":
        condition, step = operation.regions
        for targets in (_arguments(condition), _arguments(step), results):
            yield from zip(operands, targets, strict=True)
            yield from zip(_returned(step), targets, strict=True)
    elif operation.name != "func.func":
        attributes, regions = operation.attributes, list(operation.regions)
        called = [attributes["decomposition"]] if "decomposition" in attributes else []
        if "called_computations" in attributes:
            called += attributes["called_computations"]
        regions += (functions[_symbol(name)].regions[0] for name in called)
        hub = object()
        yield from ((x, hub) for x in operands + [x for r in regions for x in _returned(r)])
        yield from ((hub, x) for x in results + [x for r in regions for x in _arguments(r)])


def _deciding(operation: Any) -> list[Any]:
    if operation.name == "stablehlo.while":
        return _returned(operation.regions[0])
    return list(operation.operands) if operation.name in ("stablehlo.case", "stablehlo.if") else []


def _arguments(region: Any) -> list[Any]:
    return list(region.blocks[0].arguments)


def _returned(region: Any) -> list[Any]:
    *_, last = region.blocks[0].operations
    return list(last.operands)


def _symbol(attribute: Any) -> str:
    return str(attribute.value)
