"""The data pipeline, from a user's files to batches of tokens.

`discovery` finds the files, `io` parses them, `readers` turns their rows into records, `preprocess`
tokenizes the records, `store` keeps the tokens on disk, and `sampling` cuts them into examples.
`media` does the same for images and audio. `schemas` says which reader and which preprocessing each
`Objective.layout` uses.
"""
