"""What happens between optimizer steps: logging, validation, checkpoints and uploads."""
