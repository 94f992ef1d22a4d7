from setuptools import Extension, setup

setup(
    packages=[],
    ext_modules=[
        Extension("wordtable", ["src/wordtable.c"]),
        Extension("wordtable_fixed", ["src/wordtable_fixed.c"], depends=["src/wordtable.c"]),
    ],
)
