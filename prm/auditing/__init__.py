"""Checking labels against a PRM, and correcting them."""
