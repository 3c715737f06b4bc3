"""JSON Lines, arrays and documents."""
