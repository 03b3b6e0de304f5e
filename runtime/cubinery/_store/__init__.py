"""Artifact folders and tuning tables, as they are stored."""
