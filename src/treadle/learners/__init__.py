"""What a run trains: the protocol, learners that need no framework, and what back ends share."""
