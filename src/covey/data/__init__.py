"""Client data, and ways to partition rows among clients.

Data is an array or tensor with a row for each example, or tuples and dicts of those. A list counts
as one array. So does a data frame, whose columns are matched by name between clients and test data.
covey copies the rows once and keeps their dtypes, so convert features to `float32` unless you want
`float64` arithmetic.

A PyTorch `Dataset` counts as the tuple or dict that its items are, and a Hugging Face `Dataset` as
the dict of its columns. Their rows must have one shape, and Python floats in them become `float32`
unless they need 64 bits, as timestamps do. To choose columns of a Hugging Face data set, use its
`select_columns` and `rename_column`.

A data set that draws no random numbers is read once. One with random transforms is not copied: each
epoch of each round reads it anew, with the generators seeded from the job's seed. Rows to score are
drawn once. When a run resumes, covey compares one fixed draw of up to 256 rows of a partition, or
of up to 32 rows of each client.

A model needs inputs `x` and labels `y`. In a tuple, `y` is the last part. In a dict, it is the
field `label`, `labels`, `target` or `y`. `x` is the one other part, or the tuple or dict of
several.

Memory-mapped arrays, as from `np.load(path, mmap_mode="r")` or `np.memmap`, are not copied: a
client's rows are read when it is drawn, and a partition keeps 8 bytes for each row in memory.
Arithmetic on such an array, as in `x / 255`, reads all of it, so do that in the model. When a run
resumes, covey compares only the first client's rows and about a hundred rows of each mapped array.
"""

from covey.data.clients import Clients
from covey.data.makers import at_sites, from_clients, from_function, from_parquet
from covey.data.partitions import by_key, dirichlet, iid, shards

__all__ = [
    "Clients",
    "at_sites",
    "by_key",
    "dirichlet",
    "from_clients",
    "from_function",
    "from_parquet",
    "iid",
    "shards",
]
