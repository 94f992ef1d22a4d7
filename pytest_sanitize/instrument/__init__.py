"""Building or finding a project's instrumented binaries."""
