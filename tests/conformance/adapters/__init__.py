"""One file per learner, as `tests.conformance.contract` describes."""
