"""Jobs: compiling a round and its test, sampling cohorts, and accounting for privacy."""
