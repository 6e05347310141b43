"""Slang sources, their compiler and the disk cache."""
