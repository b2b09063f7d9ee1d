"""Turns a dirty folder or a web crawl into clean, deduplicated documents."""
