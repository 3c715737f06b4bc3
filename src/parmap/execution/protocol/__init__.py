"""What passes between the caller and a worker."""
