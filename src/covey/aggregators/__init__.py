"""Steps that compress, bound, protect and combine the clients' updates, and chains of them."""

from covey.aggregators.bounds import adaptive_clip, adaptive_zero, clip, zero
from covey.aggregators.chains import Aggregator, chain, compress
from covey.aggregators.codecs import Codec
from covey.aggregators.combiners import Combiner, krum, mean, median, multi_krum, trimmed_mean
from covey.aggregators.faulty import faults
from covey.aggregators.masking import secure
from covey.aggregators.noising import gaussian
from covey.aggregators.rounding import bfloat16, quantize
from covey.aggregators.sparse import mindspore, sparsify, top_k
from covey.aggregators.steps import Step

__all__ = [
    "Aggregator",
    "Codec",
    "Combiner",
    "Step",
    "adaptive_clip",
    "adaptive_zero",
    "bfloat16",
    "chain",
    "clip",
    "compress",
    "faults",
    "gaussian",
    "krum",
    "mean",
    "median",
    "mindspore",
    "multi_krum",
    "quantize",
    "secure",
    "sparsify",
    "top_k",
    "trimmed_mean",
    "zero",
]
