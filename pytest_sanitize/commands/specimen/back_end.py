"""The specimen's build back end, which needs no package and so no network."""

import os
import shlex
import subprocess
import zipfile

WHEEL = "specimen-1-py3-none-any.whl"


def build_wheel(directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    compiler = shlex.split(os.environ["CC"])
    subprocess.run([*compiler, "-shared", "-fPIC", "-pthread", "specimen.c", "-o", "libspecimen.so"], check=True)
    with zipfile.ZipFile(os.path.join(directory, WHEEL), "w") as wheel:
        wheel.write("libspecimen.so", "specimen/libspecimen.so")
        wheel.writestr("specimen/__init__.py", "")
        wheel.writestr("specimen-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: specimen\nVersion: 1\n")
        wheel.writestr("specimen-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n")
        wheel.writestr("specimen-1.dist-info/RECORD", "")
    return WHEEL
