"""Running plans on this machine, with every client's data at hand."""
