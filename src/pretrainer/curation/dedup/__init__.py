"""Finds exact and near duplicates, in bounded memory."""
