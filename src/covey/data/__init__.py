"""Client data, and ways to partition rows among clients.

Data is an array or tensor with a row for each example, or tuples and dicts of those. A list counts
as one array. So does a data frame, whose columns are matched by name between clients and test data.
covey copies the rows once and keeps their dtypes, so convert features to `float32` unless you want
`float64` arithmetic.

A PyTorch `Dataset` counts as the tuple or dict that its items are, and a Hugging Face `Dataset` as
the dict of its columns. Python floats in them become `float32` unless they need 64 bits, as
timestamps do. To choose columns of a Hugging Face data set, use its `select_columns` and
`rename_column`.

A data set is read a batch at a time as its clients train, with the generators seeded from the job's
seed, so each epoch draws any random transforms anew. One that draws no random numbers and takes at
most 1 GiB is read once and kept: at once, or with `labels=` when each client first trains. Rows to
score are drawn once. When a run resumes, covey compares one fixed draw of up to 256 rows of a lazy
partition, or of up to 32 rows of each client.

Rows must have one shape, unless you give `collate=`. That function gets a list of items of a data
set or a list, and returns tensors in a tuple or dict, each with a row for each item. A size may
differ between batches if it differs among 256 items from all over the data, or 20,000 of tokens.

A model needs inputs `x` and labels `y`. In a tuple, `y` is the last part. In a dict, it is the
field `label`, `labels`, `target` or `y`. `x` is the one other part, or the tuple or dict of
several.

Memory-mapped arrays, as from `np.load(path, mmap_mode="r")` or `np.memmap`, are not copied: a
client's rows are read when it is drawn, and a partition keeps only each row's place and label.
Arithmetic on such an array, as in `x / 255`, reads all of it, so do that in the model. When a run
resumes, covey compares only the first client's rows and about a hundred rows of each mapped array.
"""

from covey.data.clients import Clients
from covey.data.makers import at_sites, from_clients, from_function, from_parquet
from covey.data.partitions import by_key, dirichlet, iid, quantity_skew, shards

__all__ = [
    "Clients",
    "at_sites",
    "by_key",
    "dirichlet",
    "from_clients",
    "from_function",
    "from_parquet",
    "iid",
    "quantity_skew",
    "shards",
]
