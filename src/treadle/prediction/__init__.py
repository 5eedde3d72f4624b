"""`predict`: a function's values for every sample, as Parquet."""
