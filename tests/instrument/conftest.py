from support.projects import cache_directory  # noqa: F401
