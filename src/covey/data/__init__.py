"""Client data, and ways to share rows out among clients."""

from covey.data.clients import Clients, from_clients
from covey.data.partitions import by_key, dirichlet, iid, shards

__all__ = ["Clients", "by_key", "dirichlet", "from_clients", "iid", "shards"]
