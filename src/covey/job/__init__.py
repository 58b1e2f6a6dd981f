"""What is to run: a job, its round and test as plans, and who takes part."""
