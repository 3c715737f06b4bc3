"""What can be done to a stream, a kind of step or operation a file."""
