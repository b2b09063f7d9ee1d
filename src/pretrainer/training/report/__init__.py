"""What a run shows its user: the start-up banner and report.html."""
