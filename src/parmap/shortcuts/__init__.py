"""Faster ways to the same rows. Without this folder only the speed would change."""
