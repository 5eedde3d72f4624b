"""`fit`, the standard stream of workloads."""
