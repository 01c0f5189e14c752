"""Thread stores."""
