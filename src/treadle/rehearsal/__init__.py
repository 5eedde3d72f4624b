"""The half of `treadle check` that runs inside the user's script."""
