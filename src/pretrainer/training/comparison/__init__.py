"""Sets runs side by side, from their folders alone. Nothing here imports torch."""
