"""Fine-tuning tasks: objectives that also make predictions and compute metrics from them."""
