"""Portable bodies as bytes."""

import dataclasses

import jax
from jax.extend.mlir import deserialize_portable_artifact, serialize_portable_artifact
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

from covey.errors import CoveyError
from covey.ir.bodies import TracedBody
from covey.ir.precision import full_precision


class OtherVersion(CoveyError):
    """Code that another version of JAX exported, and that this one cannot load."""


def export_bytes(body: TracedBody) -> bytes:
    """The body's export, with no trace of the files that its source lay in."""
    if body.stored is not None:
        return body.stored
    with mlir.make_ir_context():
        module = deserialize_portable_artifact(body.exported.mlir_module_serialized)
        PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        stripped = _portable(module)
    return bytes(dataclasses.replace(body.exported, mlir_module_serialized=stripped).serialize())


def import_body(name: str, data: bytes, jax_version: str) -> TracedBody:
    """The body that `export_bytes` wrote, under the version of JAX that is named."""
    try:
        exported = jax.export.deserialize(bytearray(data))
        exported.mlir_module()
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in exported.in_avals]
        with full_precision():
            jaxpr = jax.make_jaxpr(exported.call)(*shapes)
    except Exception as error:
        if jax_version == jax.__version__:
            raise CoveyError(f"The code of `{name}` is not a valid export.") from error
        raise OtherVersion(
            f"The code of `{name}` was exported by JAX {jax_version}, and JAX {jax.__version__} "
            "cannot load it.\nAn export loads for about six months, and not in a JAX that is more "
            "than three weeks older.\nUse one version of JAX, or save the program again."
        ) from error
    return TracedBody(name, jaxpr, True, exported.call, data)


def _portable(module: mlir.ir.Module) -> bytes:
    """The module in the oldest StableHLO that JAX itself would write."""
    requirement = stablehlo.StablehloCompatibilityRequirement.WEEK_4
    version = stablehlo.get_version_from_compatibility_requirement(requirement)
    return bytes(serialize_portable_artifact(module, version, True))
