"""The named model sizes that `model.size` chooses from. They apply to every family."""

# name: (layers, hidden size)
MODEL_SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (8, 512),
    "124m": (12, 768),
    "350m": (24, 1024),
    "1b": (20, 2048),
    "3b": (26, 3072),
    "7b": (32, 4096),
}
