"""C++ test frameworks: how each lists its cases, runs some of them, and says how they went."""
