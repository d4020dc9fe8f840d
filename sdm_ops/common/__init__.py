"""What the planners and references of more than one family use."""
