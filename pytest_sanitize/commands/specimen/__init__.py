"""The small project in which `doctor` plants its bugs."""
