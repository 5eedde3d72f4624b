"""One file per learner, as `conformance.contract` describes."""
