"""Streams a corpus from the Hugging Face Hub or from URLs."""
