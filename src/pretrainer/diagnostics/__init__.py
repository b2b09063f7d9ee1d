"""`pretrainer doctor`, which checks in about a minute that a machine or a cluster can train."""
