"""Running plans with simulated clients, on this machine's threads or on a Ray cluster."""
