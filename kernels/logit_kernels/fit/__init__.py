"""Aliases at the module paths that pickles of release 0.1.0 import."""
