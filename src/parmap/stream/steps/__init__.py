"""What can be done to a stream, one step a file."""
