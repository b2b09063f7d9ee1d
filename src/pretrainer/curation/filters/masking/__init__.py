"""Replaces personal data and keys with stand-ins.

Every pattern starts with a rare character and has bounded or possessive repeats, so a search is
fast on ordinary text and linear on any text. Boundaries are ASCII, since Chinese has no spaces.
"""
