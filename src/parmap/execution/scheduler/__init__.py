"""Handing tasks to workers, and dealing with their faults."""
