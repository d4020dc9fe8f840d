"""What the planners of more than one family use."""
