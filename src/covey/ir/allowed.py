"""The operations that portable code may hold when it comes from another party.

They compute arrays from arrays. None reads or writes a file, a socket or another device, calls back
into Python, carries machine code, or gives memory that it has not written, which could hold rows.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters import mlir

from covey.ir.bodies import TracedBody
from covey.ir.exports import export_bytes
from covey.ir.program import Program
from covey.ir.storage import bodies_of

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


def forbidden_in(program: Program) -> list[str]:
    """What `program` holds beyond the allow-list, by name."""
    portable = (body for body in bodies_of(program) if isinstance(body, TracedBody))
    found = {name for body in portable for name in _forbidden_in(body)}
    return sorted(found)


def _forbidden_in(body: TracedBody) -> Iterator[str]:
    with opened(body) as (exported, module):
        if exported.ordered_effects or exported.unordered_effects or exported.nr_devices != 1:
            yield "a side effect, or a second device"
        for operation in operations_of(module):
            if operation.name == "stablehlo.custom_call":
                target = mlir.ir.StringAttr(operation.attributes["call_target_name"]).value
                if not _CUSTOM_CALLS.fullmatch(target):
                    yield f"the call {target}"
            elif operation.name not in _OPERATIONS:
                yield operation.name


@contextmanager
def opened(body: TracedBody) -> Iterator[tuple[jax.export.Exported, Any]]:
    """A body's export as it travels, and the StableHLO module in that."""
    exported = jax.export.deserialize(bytearray(export_bytes(body)))
    with mlir.make_ir_context():
        yield exported, deserialize_portable_artifact(exported.mlir_module_serialized)


def operations_of(module: Any) -> Iterator[Any]:
    pending = [module.operation]
    while pending:
        yield (operation := pending.pop())
        blocks = (block for region in operation.regions for block in region)
        pending += (inner.operation for block in blocks for inner in block)
