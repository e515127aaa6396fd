"""Checking and timing."""
