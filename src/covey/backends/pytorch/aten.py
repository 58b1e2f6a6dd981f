"""A module and its loss as a graph of ATen operators, in plain data, and what a graph may hold."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec

from covey.errors import CoveyError
from covey.types import Tensor
from covey.types.kinds import DTYPES

MAX_NODES = 200_000
MAX_CONSTANT_BYTES = 2**33
MAX_ITEMS = 4096  # in a list or a text that is an argument

# Operators that only compute tensors from tensors. Each may also be used in place. None reads a
# file, prints, takes raw strides or offsets, or skips the check of an index.
ALLOWED = frozenset(
    """
    __and__ __iand__ __ior__ __or__ __xor__ _pack_padded_sequence _pad_packed_sequence _softmax
    _to_copy _weight_norm abs acos acosh adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d add addcdiv
    addcmul addmm affine_grid_generator alias all alpha_dropout amax amin any arange argmax argmin
    argsort asin asinh atan atan2 atanh avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm
    bernoulli bilinear binary_cross_entropy binary_cross_entropy_with_logits bincount bitwise_and
    bitwise_not bitwise_or bitwise_xor bmm broadcast_tensors broadcast_to bucketize cat cdist ceil
    celu channel_shuffle chunk clamp clamp_max clamp_min clip clone col2im concat concatenate conj
    constant_pad_nd contiguous conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d convolution copy cos cosh cosine_embedding_loss cosine_similarity
    count_nonzero cross_entropy_loss ctc_loss cummax cummin cumprod cumsum detach diag diag_embed
    diagonal diff digamma div dot dropout einsum elu embedding embedding_bag empty empty_like eq
    erf erfc erfinv exp exp2 expand expand_as expm1 exponential eye feature_alpha_dropout
    feature_dropout fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_irfft fft_irfft2 fft_rfft
    fft_rfft2 fill flatten flip floor floor_divide fmod full full_like gather ge gelu glu
    grid_sampler group_norm gru gru_cell gt hardshrink hardsigmoid hardswish hardtanh
    hinge_embedding_loss hstack huber_loss im2col imag index index_add index_copy index_fill
    index_put index_select instance_norm isfinite isin isinf isnan item kl_div l1_loss layer_norm
    le leaky_relu lerp lgamma lift_fresh_copy linalg_cross linalg_matrix_norm linalg_norm
    linalg_vector_norm linear linspace log log10 log1p log2 log_sigmoid log_softmax logaddexp
    logcumsumexp logical_and logical_not logical_or logical_xor logit logsumexp lstm lstm_cell lt
    mT margin_ranking_loss masked_fill masked_scatter masked_select matmul max max_pool1d
    max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices
    max_unpool2d maximum mean median meshgrid min minimum mish mm moveaxis movedim mse_loss mul
    multi_margin_loss multilabel_margin_loss multinomial mv nan_to_num nanmean nansum narrow
    native_dropout native_layer_norm ne neg new_empty new_full new_ones new_zeros nll_loss
    nll_loss_nd nonzero nonzero_numpy norm normal numpy_T one_hot ones ones_like outer pad
    pairwise_distance permute pixel_shuffle pixel_unshuffle poisson_nll_loss polar pow prelu prod
    rand rand_like randint randint_like randn randn_like randperm real reciprocal relu relu6
    remainder repeat repeat_interleave reshape reshape_as rms_norm rnn_relu rnn_relu_cell rnn_tanh
    rnn_tanh_cell roll rot90 round rrelu rsqrt rsub scalar_tensor scaled_dot_product_attention
    scatter scatter_add scatter_reduce searchsorted select selu sgn sigmoid sign silu sin sinh
    slice smooth_l1_loss soft_margin_loss softmax softplus softshrink sort split split_with_sizes
    sqrt square squeeze stack std std_mean stft sub sum swapaxes sym_numel sym_size t
    take_along_dim tan tanh tensor_split tensordot threshold tile to topk trace transpose tril
    triplet_margin_loss triu true_divide trunc type_as unbind unflatten unfold uniform unsqueeze
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d var var_mean view view_as view_as_complex view_as_real
    vstack where xlogy zero zeros zeros_like
    """.split()  # noqa: SIM905
)
# Arithmetic on sizes, which are Python's numbers.
ON_SIZES: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in "add sub mul truediv floordiv mod neg eq ne lt le gt ge and_ or_".split()  # noqa: SIM905
} | {
    **{name: getattr(math, name) for name in ("ceil", "floor", "pow", "trunc")},
    "sym_float": float,
    "sym_int": int,
    "sym_max": max,
    "sym_min": min,
    "sym_sqrt": math.sqrt,
}
PICK = "getitem"  # one of an operator's several results
FORMATS = "strided", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"
DEVICE = "device"  # stands for wherever the graph runs


class Plain(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Value(Plain, frozen=True, tag="value"):
    """An input, a constant or a node's result. They are numbered in that order."""

    at: int


class Name(Plain, frozen=True, tag="name"):
    """A dtype, one of the `FORMATS`, or `DEVICE`."""

    name: str


Item = Value | Name | bool | int | float | str | None
Argument = Item | list[Item]


class Node(Plain, frozen=True):
    """A call of an operator such as `aten.conv2d.default`, and the modes that it runs in."""

    operator: str
    args: list[Argument]
    kwargs: dict[str, Argument] = {}
    no_grad: bool = False
    autocast: Literal["bfloat16", "float16"] | None = None

    def items(self) -> Iterator[Item]:
        for argument in (*self.args, *self.kwargs.values()):
            yield from argument if isinstance(argument, list) else [argument]


class Constant(Plain, frozen=True):
    dtype: str
    shape: list[int]
    data: bytes


class Graph(Plain, frozen=True):
    """A function of `params` parameters, `buffers` buffers and a batch. It gives the loss first.

    It changes its buffers in place. `example` has the shapes of a small batch that it takes.
    """

    params: int
    buffers: int
    example: list[list[int]]
    constants: list[Constant]
    nodes: list[Node]
    outputs: list[int]

    @property
    def inputs(self) -> int:
        return self.params + self.buffers + len(self.example)


def forbidden_in(graph: Graph) -> set[str]:
    return {node.operator[:80] for node in graph.nodes if not _is_allowed(node.operator)}


def _is_allowed(name: str) -> bool:
    match name.split("."):
        case ["aten", packet, _]:
            return packet in ALLOWED or packet.removesuffix("_") in ALLOWED
    return name == PICK or name in ON_SIZES


def check(graph: Graph) -> None:
    """Raises unless the graph is within the limits, and uses only values that it has made."""
    if len(graph.nodes) > MAX_NODES or len(graph.constants) > MAX_NODES:
        raise CoveyError(f"Its graph has more than {MAX_NODES:,} operators or constants.")
    if sum(len(constant.data) for constant in graph.constants) > MAX_CONSTANT_BYTES:
        raise CoveyError(f"Its frozen weights take more than {MAX_CONSTANT_BYTES >> 30} GiB.")
    for number, constant in enumerate(graph.constants):
        is_known = constant.dtype in DTYPES - {"str"} and min(constant.shape, default=0) >= 0
        size = is_known and math.prod(constant.shape[:64]) * Tensor(constant.dtype).numpy.itemsize
        if not is_known or len(constant.shape) > 64 or size != len(constant.data):
            raise CoveyError(f"Constant {number} of its graph does not have its dtype and shape.")
    first = graph.inputs + len(graph.constants)
    for number, node in enumerate(graph.nodes):
        where = f"Node {number} of its graph ({node.operator!r:.80})"
        arguments = node.args, node.kwargs, *node.args, *node.kwargs.values(), *node.items()
        if any(isinstance(x, str | list | dict) and len(x) > MAX_ITEMS for x in arguments):
            raise CoveyError(f"{where} has an argument of more than {MAX_ITEMS:,} items.")
        for item in node.items():
            if isinstance(item, Value) and not 0 <= item.at < first + number:
                raise CoveyError(f"{where} uses a value before it is made.")
            if isinstance(item, Name) and item.name not in {*DTYPES, *FORMATS, DEVICE} - {"str"}:
                raise CoveyError(f"{where} uses the unknown name {item.name!r:.40}.")
    if not graph.outputs or not all(0 <= at < first + len(graph.nodes) for at in graph.outputs):
        raise CoveyError("Its graph gives a value that it does not make.")
