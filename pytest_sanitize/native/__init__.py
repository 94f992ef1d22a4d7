"""C and C++ test executables as pytest tests."""
