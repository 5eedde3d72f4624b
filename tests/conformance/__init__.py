"""One suite for every learner. `contract.py` says how to add one."""
