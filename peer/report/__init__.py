"""Where a peer's events go: to the person at the terminal (display.py), and to records (metrics.py)."""
