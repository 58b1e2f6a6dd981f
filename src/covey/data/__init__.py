"""Client data, and ways to share rows out among clients."""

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
