"""What each tool needs at run time."""
