"""Turns each call of a memory op into kernel launches."""
