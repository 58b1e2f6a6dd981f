"""The coordinator: runs jobs' plans among real sites, which dial in to it."""
