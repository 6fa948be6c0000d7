"""Readers of the files and data that users bring."""
