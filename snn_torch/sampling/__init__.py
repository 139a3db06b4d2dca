"""From users' data to the rows and patches that a fit learns from."""
