"""Validation of user input, and its conversion to one interface for every kind of matrix."""
