"""From users' files to token shards, and from shards to an order of examples."""
