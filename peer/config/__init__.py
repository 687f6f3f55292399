"""The run spec, which peers agree on, and the machine settings, which stay local."""
