"""A peer from start to stop. diloco.py is the method, and the place to start reading."""
