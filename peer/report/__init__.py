"""Metrics and displays."""
