"""The mixture-of-experts feed-forward layer, its load balancing and expert parallelism."""
