"""A PyTorch module as a model: trying it on a job's rows, and running it converted or natively."""
