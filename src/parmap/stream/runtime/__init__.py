"""Running a stream's plan, and saving its position."""
