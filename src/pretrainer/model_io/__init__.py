"""Loads models from runs, checkpoints, folders and the Hub, and exports Hugging Face folders.

In this package, a *native* model uses Pretrainer's implementation, a *wrapped* model uses the
`transformers` implementation, and "HF" means `transformers`. A *meta model* is on the meta device,
and its weights come one at a time from a `WeightReader`.
"""
