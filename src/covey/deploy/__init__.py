"""Taking a job to real sites: reading its file, submitting it, following it and rehearsing it."""
