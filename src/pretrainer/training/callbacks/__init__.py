"""Code that the trainer calls at fixed points: loggers, the profiler and Hub uploads."""
