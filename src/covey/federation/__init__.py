"""What a coordinator, its sites and its users share: identities and the protocol. No JAX."""
