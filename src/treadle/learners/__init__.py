"""What a run trains: the protocol, and the learners that need no framework."""
