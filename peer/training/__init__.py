"""The model and its inner loop."""
