"""A site: checks each job, runs its part on local rows, and dials out with the result."""
