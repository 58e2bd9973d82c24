"""What a stored variant depends on, and how a call is checked against that."""
