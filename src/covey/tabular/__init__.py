"""Jobs on tables: reading CSV, Parquet and xlsx files, statistics, models and predictions."""
