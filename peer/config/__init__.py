"""The two kinds of configuration, and how they are read. Nothing here loads torch.

The run spec (spec.py and model.py, read by loading.py) is what all peers of a run must agree on. The machine
settings (machine.py) are what each volunteer chooses alone. options.py makes both from the library's keyword
arguments, and values.py holds the value types and error messages that they share.
"""
