"""What all sources and steps are made of."""
