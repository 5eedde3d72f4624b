"""How much of its time a run under faults spends on steps that count."""
