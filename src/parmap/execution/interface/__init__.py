"""What users, backends and jobs are written against."""
