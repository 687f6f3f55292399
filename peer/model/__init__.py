"""A model as its users get it: the files of an export, and what it keeps of a pretrained base."""
