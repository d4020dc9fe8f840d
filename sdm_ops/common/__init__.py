"""What more than one family, or more than one model, uses."""
