"""Images and audio as arrays. Nothing here needs torch."""
