"""People's own tables: reading their files, their statistics, their models and scoring new rows."""
